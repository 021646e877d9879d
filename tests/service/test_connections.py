"""A real server, and clients that are slow, surplus or speak unusual HTTP."""

import contextlib
import http.client
import json
import socket
import time

import pytest
from websockets.sync.client import connect

from tests.service.api import ok, pack, refused
from tests.service.servers import Server, wait_until
from tests.service.test_limits import LSTM, MIB, zeros

pytestmark = pytest.mark.slow

HEAD = b"POST /v1/cells/a/forward HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


def serving(folder, **limits):
    server = Server(folder / "data", **limits)
    try:
        server.start().api.serve("a")
        yield server
    finally:
        server.api.http.close()
        server.kill()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("strict"), max_head_bytes=2000)


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("impatient"), client_timeout=2)


def linked(server, first=b""):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    link.sendall(first)
    return link


def problem_on(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, json.loads(response.read())["code"]


def test_slow_clients_are_cut_off(impatient):
    with (
        linked(impatient) as silent,
        linked(impatient, HEAD) as in_head,
        linked(impatient, HEAD + b"Content-Length: 900\r\n\r\n[") as in_body,
    ):
        assert silent.recv(1) == b""
        for link in in_head, in_body:
            assert problem_on(link) == (408, "request_timeout")
            assert link.recv(1) == b""

    body = json.dumps({"x": zeros(1, 1).tolist()}).encode().ljust(30_000)
    with linked(impatient, HEAD + b"Content-Length: 30000\r\n\r\n") as link:
        for start in range(0, len(body), 1000):  # a steady one may take its time
            time.sleep(0.15)
            link.sendall(body[start : start + 1000])
        assert link.recv(12) == b"HTTP/1.1 200"


def test_clients_that_read_nothing_are_cut_off(impatient):
    body = pack({"x": zeros(10_000, 64)})
    request = HEAD.replace(b"json", b"msgpack") + b"Content-Length: %d\r\n\r\n" % len(body) + body
    with linked(impatient, request) as link:
        link.recv(1, socket.MSG_PEEK)

        def is_cut_off():
            try:
                link.sendall(b"\r\n")
            except ConnectionError:
                return True

        wait_until(is_cut_off, 20)


def test_endless_headers_and_trailers_are_refused(strict):
    to_trailer = HEAD + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"
    for start in HEAD, to_trailer:
        with linked(strict, start + b"X-Long: ") as link:
            if start is to_trailer:
                assert link.recv(4096).startswith(b"HTTP/1.1 100")  # so it has read the head
            link.sendall(b"x" * 3000)
            assert problem_on(link) == (431, "head_too_large")


def test_a_head_counts_without_its_body_and_past_the_limit_has_no_effect(strict):
    def opened(id, padding):
        head = b"PUT /v1/cells/a/streams/%s HTTP/1.1\r\nHost: localhost\r\n" % id
        head += b"Content-Length: 5000\r\nX-Long: "
        return linked(strict, head + b"x" * padding + b"\r\n\r\n" + b"{}".ljust(5000))

    with opened(b"within", 1880) as link:
        assert link.recv(12) == b"HTTP/1.1 201"
    with opened(b"beyond", 2000) as link:
        assert problem_on(link) == (431, "head_too_large")
    refused(strict.api.get("a/streams/beyond"), 404, "stream_not_found")
    long = strict.api.http.delete("/v1/cells/a", headers={"x-long": "x" * 2000})
    refused(long, 431, "head_too_large", "max_head_bytes")
    ok(strict.api.get("a"))


@pytest.mark.parametrize(
    "text",
    [
        b"\x16\x03\x01",
        b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n",
        HEAD + b"Content-Length: x\r\n\r\n",
    ],
)
def test_what_is_not_http_gets_a_problem(strict, text):
    with linked(strict, text) as link:
        assert problem_on(link) == (400, "malformed_body")


@pytest.mark.parametrize(
    "connection",
    [
        [("connection", "Upgrade, HTTP2-Settings")],
        [("connection", "close, Upgrade")],
        [("connection", "Upgrade, HTTP2-Settings"), ("connection", "keep-alive")],
        [("proxy-connection", "Upgrade")],
    ],
)
def test_a_request_that_offers_http2_keeps_its_body(strict, connection):
    offer, state = [*connection, ("upgrade", "h2c")], [[0.5] * LSTM.hidden_size]
    body = json.dumps({"h0": state}).encode()
    for content in body, iter([body[:5], body[5:]]):
        ok(strict.api.http.put("/v1/cells/a/streams/h2c", content=content, headers=offer))
        assert ok(strict.api.get("a/streams/h2c"))["h_n"].tolist() == state
        strict.api.delete("a/streams/h2c")
    head = b"PUT /v1/cells/a/streams/h2c HTTP/1.1\r\nHost: localhost\r\n"
    head += b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
    with linked(strict, head + b"Content-Length: 2\r\n\r\n[]") as link:  # in one read
        assert problem_on(link) == (422, "invalid_request")


def test_pipelined_offers_of_http2_are_all_answered(strict):
    offer = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: %s\r\nUpgrade: h2c\r\n\r\n"
    with linked(strict, offer % b"Upgrade" * 999 + offer % b"close, Upgrade" + b"ignored") as link:
        replies = b"".join(iter(lambda: link.recv(2**16), b""))
    assert replies.count(b"HTTP/1.1 200") == 1000


def test_surplus_connections_are_told_so_and_probes_pass(start_server):
    server = start_server(max_connections=8)
    server.api.serve("a")
    with contextlib.ExitStack() as stack:
        for _ in range(7):  # and the connection that uploaded the cell
            url = f"ws://127.0.0.1:{server.port}/v1/cells/a/ws"
            stack.enter_context(connect(url, proxy=None))
        for _ in range(2):
            link = stack.enter_context(
                linked(server, b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            )
            assert link.recv(12) == b"HTTP/1.1 200"
        with linked(server, b"GET /v1/cells HTTP/1.1\r\nHost: localhost\r\n\r\n") as link:
            assert problem_on(link) == (503, "overloaded")
            assert link.recv(1) == b""
    wait_until(lambda: server.api.http.get("/v1/cells").is_success)


def test_large_bodies_share_a_budget(start_server):
    server = start_server(max_buffered_bytes=2 * MIB)
    server.api.serve("a")

    def large():
        return server.api.forward("a", x=zeros(1000, 64), outputs=["h_n"])

    with linked(server, HEAD + b"Content-Length: 9000000\r\n\r\n" + b" " * 3 * MIB):
        wait_until(lambda: not large().is_success)
        refused(large(), 503, "overloaded", "max_buffered_bytes")
        ok(server.api.forward("a", x=zeros(2, 2)))
    wait_until(lambda: large().is_success)
