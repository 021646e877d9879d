"""A request that repeats the head before it goes past the parser, and must fare the same."""

import asyncio
import random
import time

import h11
import pytest
from starlette.requests import Request
from starlette.responses import Response

from rnnserve.http.connections.http_protocol import HttpProtocol
from tests.service.api import ok, refused
from tests.service.links import Link
from tests.service.test_access import KEYS, X, using

HEAD = b"PUT /a HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
PLAIN = HEAD % 4 + b"abcd"
REQUESTS = [
    PLAIN,
    HEAD % 4 + b"\r\n\r\n",
    HEAD % 0,
    HEAD % len(PLAIN) + PLAIN,
    PLAIN.replace(b"/a", b"/b"),
    PLAIN.replace(b"Host: a", b"Host: a\r\nConnection: Upgrade\r\nUpgrade: h2c"),
    b"GET /a HTTP/1.1\r\nHost: a\r\n\r\n",
    b"PUT /a HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n",
]


@pytest.fixture
async def link():
    """`served` has the method, path and body of each request."""

    async def app(scope, receive, send):
        link.served.append((scope["method"], scope["path"], await Request(scope, receive).body()))
        scope["path"] = "changed"
        await Response()(scope, receive, send)

    link = Link(app)
    link.served = []
    yield link
    link.close()
    await link.idle()


async def send_each(link, reads):
    for data in filter(None, reads):
        link.send(data)
        for _ in range(3):
            await asyncio.sleep(0)
    await link.idle()


def as_h11_reads(data):
    server = h11.Connection(h11.SERVER)
    server.receive_data(data)
    head, body = server.next_event(), b""
    while isinstance(event := server.next_event(), h11.Data):
        body += event.data
    return head.method.decode(), head.target.decode(), body


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(20))
async def test_any_requests_in_any_reads_are_served_as_they_were_sent(link, seed):
    rng = random.Random(seed)
    requests = [each for each in rng.choices(REQUESTS, k=30) for _ in range(rng.randint(1, 4))]
    reads = [b""]
    for request in requests:
        request = rng.choice([b"", b"", b"", b"\r\n", b"\r\n\r\n"]) + request
        cut = rng.choice([len(request), len(request) - 2, rng.randrange(len(request))])
        reads[-1] += request[:cut]
        reads += [request[cut:]] if rng.random() < 0.3 else [request[cut:], b""]
    await send_each(link, reads)
    assert link.served == list(map(as_h11_reads, requests))


@pytest.mark.anyio
async def test_only_the_first_of_equal_heads_is_parsed(link, monkeypatch):
    await send_each(link, [PLAIN])
    monkeypatch.setattr(HttpProtocol, "_parse", None)
    await send_each(link, [PLAIN, HEAD % 4, b"ef", b"gh"])
    assert [body for _, _, body in link.served] == [b"abcd", b"abcd", b"efgh"]


@pytest.mark.anyio
@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\n", b"\n\r\n"])
async def test_a_head_has_only_one_way_to_end(link, end):
    await send_each(link, [(HEAD % 4).removesuffix(b"\r\n\r\n") + end + b"\r\n\r\n"])
    assert link.statuses() == [400]


def test_each_request_of_a_connection_is_judged_by_its_own_key(start_app):
    api = using(start_app(keys=KEYS), "root-1")
    api.serve("a")
    for _ in range(3):
        ok(using(api, "ann-1").forward("a", x=X))
    for _ in range(3):
        refused(using(api, "ann-9").forward("a", x=X), 401, "unauthorized")
    for _ in range(3):
        refused(using(api, "bob-1").send("POST", "a/backward", {"x": X}), 403, "forbidden")


def test_a_token_expires_between_equal_requests(start_app, monkeypatch):
    api = using(start_app(keys=KEYS), "root-1")
    api.serve("a")
    made = ok(api.http.post("/v1/tokens", json={"model": "a"}))
    for _ in range(3):
        ok(using(api, made["token"]).forward("a", x=X))
    monkeypatch.setattr(time, "time", lambda: made["expires_at"])
    refused(api.forward("a", x=X), 401, "unauthorized", "expired")
