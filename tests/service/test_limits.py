"""Each limit refuses by name, and what is refused or allowed takes bounded memory."""

import contextlib
import gzip
import http.client
import io
import json
import resource
import socket
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.client import connect

from tests import factories
from tests.service.api import JSON, MSGPACK, ok, pack, refused
from tests.service.servers import Server, wait_until

LSTM = factories.descriptor()
LSTM_BYTES = sum(array.nbytes for array in factories.weights(LSTM).values())
MIB = 2**20
HEAD = b"POST /v1/cells/a/forward HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"


def zeros(steps, batch):
    return np.zeros((steps, batch, 5), np.float32)


@pytest.mark.parametrize(
    ("setting", "limit", "within", "beyond"),
    [
        ("max_steps", 3, (3, 2), (4, 2)),
        ("max_batch", 3, (2, 3), (2, 4)),
        ("max_work", 100_000, (5, 2), (50, 2)),
        ("max_request_bytes", 3 * MIB, (10_000, 2), (100_000, 2)),
    ],
)
def test_limits_on_a_request(start_app, setting, limit, within, beyond):
    api = start_app(**{setting: limit})
    api.serve("a")
    for id in (ids := [f"s{i}" for i in range(beyond[1])]):
        ok(api.open("a", id))
    refused(api.forward("a", x=zeros(*beyond)), 422, "limit_exceeded", setting)
    refused(api.step_many("a", ids, zeros(*beyond), "any"), 422, "limit_exceeded", setting)
    ok(api.forward("a", x=zeros(*within)))
    assert set(ok(api.step_many("a", ids[: within[1]], zeros(*within), "any"))["seq"]) == {1}


@pytest.mark.parametrize("encoding", [JSON, MSGPACK])
@pytest.mark.parametrize("limit", [16, 500])
def test_the_limit_on_nesting(start_app, encoding, limit):
    api = start_app(max_nesting=limit)
    api.serve("a")
    within = [0.5]
    for level in range(limit - 2):
        within = [0.5, within] if level % 2 else {"a": 1, "b": within}
    refused(api.forward("a", encoding, x=within), 422, "invalid_request")
    refused(api.forward("a", encoding, x=[within]), 400, "malformed_body", "max_nesting")
    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/a/ws") as link:
        link.send_json({"stream": "s", "seq": 1, "x": [within]})
        assert "max_nesting" in link.receive_json()["error"]["detail"]


def test_the_limit_on_cells_lets_one_be_replaced(start_app):
    api = start_app(max_cells=2)
    data = api.serve("a").to_bytes()
    ok(api.create("b", LSTM))
    refused(api.create("c", LSTM), 422, "limit_exceeded", "max_cells")
    refused(api.put_file("c", data), 422, "limit_exceeded", "max_cells")
    api.serve("a", seed=1)
    api.delete("b")
    api.serve("c")


def test_total_weights_count_the_versions_that_streams_keep(start_app):
    api = start_app(max_total_weight_bytes=2 * LSTM_BYTES)
    data = api.serve("a").to_bytes()
    ok(api.open("a", "s"))
    api.serve("a", seed=1)
    ok(api.create("b", LSTM))
    for response in api.put_file("b", data), api.upload("b", factories.weights(LSTM)):
        refused(response, 422, "limit_exceeded", "max_total_weight_bytes")
    api.delete("a/streams/s")
    api.serve("a", seed=2)
    api.serve("b")


@pytest.mark.parametrize("encoding", [JSON, MSGPACK])
def test_ten_times_the_request_takes_at_most_ten_times_the_memory(api, encoding):
    api.serve("a")
    ok(api.open("a", "s"))

    def peak(call, steps):
        x = factories.inputs(LSTM, steps, 1)["x"]
        ok(call(x))
        tracemalloc.start()
        try:
            assert call(x).is_success
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for call in (
        lambda x: api.forward("a", encoding, x=x),
        lambda x: api.step("a", "s", x[:, 0], "any", encoding),
    ):
        assert peak(call, 2000) <= 10 * peak(call, 200)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="no other system enforces the cap")
def test_a_body_that_would_swell_is_refused(start_app):
    api, count = start_app(max_request_bytes=32 * MIB), 2 * MIB
    api.serve("a")
    for body, media_type in [
        (b"\x81\xa1x\xdd" + count.to_bytes(4) + b"\x90" * count, MSGPACK),
        (b'{"x": [' + b"[]," * count + b"[]]}", JSON),
    ]:
        headers = {"content-type": media_type}
        response = api.http.post("/v1/cells/a/forward", content=body, headers=headers)
        refused(response, 422, "limit_exceeded", "max_request_bytes")
    ok(api.forward("a", JSON, x=zeros(20_000, 2), outputs=["h_n"]))


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A real server with little patience."""
    limits = {"client_timeout": 0.5, "max_connections": 8, "max_head_bytes": 2000}
    server = Server(tmp_path_factory.mktemp("strict") / "data", **limits)
    try:
        server.start().api.serve("a")
        yield server
    finally:
        server.api.http.close()
        server.kill()


def linked(server, first=b""):
    link = socket.create_connection(("127.0.0.1", server.port), timeout=20)
    link.sendall(first)
    return link


def problem_on(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, json.loads(response.read())["code"]


@pytest.mark.slow
def test_slow_clients_are_cut_off(strict):
    with (
        linked(strict) as silent,
        linked(strict, HEAD) as in_head,
        linked(strict, HEAD + b"Content-Length: 900\r\n\r\n[") as in_body,
    ):
        assert silent.recv(1) == b""
        for link in in_head, in_body:
            assert problem_on(link) == (408, "request_timeout")
            assert link.recv(1) == b""

    body = json.dumps({"x": zeros(1, 1).tolist()}).encode().ljust(30_000)
    with linked(strict, HEAD + b"Content-Length: 30000\r\n\r\n") as link:
        for start in range(0, len(body), 1000):  # a steady one may take its time
            time.sleep(0.05)
            link.sendall(body[start : start + 1000])
        assert link.recv(12) == b"HTTP/1.1 200"


@pytest.mark.slow
def test_clients_that_read_nothing_are_cut_off(strict):
    body = pack({"x": zeros(10_000, 64)})
    request = HEAD.replace(b"json", b"msgpack") + b"Content-Length: %d\r\n\r\n" % len(body) + body
    with linked(strict, request) as link:
        link.recv(1, socket.MSG_PEEK)

        def is_cut_off():
            try:
                link.sendall(b"\r\n")
            except ConnectionError:
                return True

        wait_until(is_cut_off, 20)


@pytest.mark.slow
def test_endless_headers_and_trailers_are_refused(strict):
    for start in HEAD, HEAD + b"Transfer-Encoding: chunked\r\n\r\n0\r\n":
        with linked(strict, start + b"X-Long: ") as link:
            ok(strict.api.get("a"))  # by now the server has read that much
            link.sendall(b"x" * 3000)
            assert problem_on(link) == (431, "head_too_large")


@pytest.mark.slow
def test_a_head_counts_without_its_body_and_past_the_limit_has_no_effect(strict):
    def opened(id, padding):
        head = b"PUT /v1/cells/a/streams/%s HTTP/1.1\r\nContent-Length: 5000\r\nX-Long: " % id
        return linked(strict, head + b"x" * padding + b"\r\n\r\n" + b"{}".ljust(5000))

    with opened(b"within", 1900) as link:
        assert link.recv(12) == b"HTTP/1.1 201"
    with opened(b"beyond", 2000) as link:
        assert problem_on(link) == (431, "head_too_large")
    refused(strict.api.get("a/streams/beyond"), 404, "stream_not_found")
    long = strict.api.http.delete("/v1/cells/a", headers={"x-long": "x" * 2000})
    refused(long, 431, "head_too_large", "max_head_bytes")
    ok(strict.api.get("a"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [b"\x16\x03\x01", b"GET /\xff HTTP/1.1\r\n\r\n", HEAD + b"Content-Length: x\r\n\r\n"]
)
def test_what_is_not_http_gets_a_problem(strict, text):
    with linked(strict, text) as link:
        assert problem_on(link) == (400, "malformed_body")


@pytest.mark.slow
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
    head = b"PUT /v1/cells/a/streams/h2c HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n"
    with linked(strict, head + b"Content-Length: 2\r\n\r\n[]") as link:  # in one read
        assert problem_on(link) == (422, "invalid_request")


@pytest.mark.slow
def test_pipelined_offers_of_http2_are_all_answered(strict):
    offer = b"GET /healthz HTTP/1.1\r\nConnection: %s\r\nUpgrade: h2c\r\n\r\n"
    with linked(strict, offer % b"Upgrade" * 999 + offer % b"close, Upgrade" + b"ignored") as link:
        replies = b"".join(iter(lambda: link.recv(2**16), b""))
    assert replies.count(b"HTTP/1.1 200") == 1000


@pytest.mark.slow
def test_surplus_connections_are_told_so_and_probes_pass(strict):
    with contextlib.ExitStack() as stack:
        for _ in range(6):
            url = f"ws://127.0.0.1:{strict.port}/v1/cells/a/ws"
            stack.enter_context(connect(url, proxy=None))
        for _ in range(2):
            link = stack.enter_context(linked(strict, b"GET /healthz HTTP/1.1\r\n\r\n"))
            assert link.recv(12) == b"HTTP/1.1 200"
        with linked(strict, b"GET /v1/cells HTTP/1.1\r\n\r\n") as link:
            assert problem_on(link) == (503, "overloaded")
            assert link.recv(1) == b""
    wait_until(lambda: strict.api.http.get("/v1/cells").is_success)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory(start_server):
    server = start_server(max_body_bytes=16 * MIB, max_weight_bytes=8 * MIB, threads=1)
    api, pid = server.api, server.process.pid
    api.serve("a")
    ok(api.open("a", "s"))
    ok(api.forward("a", x=zeros(20_000, 2)))
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[5])
    resource.prlimit(pid, resource.RLIMIT_DATA, 2 * [pages * resource.getpagesize() + 160 * MIB])

    def post(body, path="/v1/cells/a/forward", **headers):
        return api.http.post(path, content=body, headers={"content-type": JSON} | headers)

    refused(post(b" " * MIB for _ in range(300)), 413, "body_too_large")
    bomb = gzip.compress(bytes(300 * MIB), 1)
    assert post(bomb, "/v2/models/a/infer", **{"content-encoding": "gzip"}).status_code == 413
    np.savez_compressed(file := io.BytesIO(), w=np.zeros(300 * MIB, np.uint8))
    refused(api.put_file("a/weights", file.getvalue()), 413, "body_too_large")
    for opening, media_type in (b"[", JSON), (b'{"x":', JSON), (b"\x91", MSGPACK):
        refused(post(opening * MIB, **{"content-type": media_type}), 400, "malformed_body")
    for shape in (2**31 - 1, 0), (0, 2**31 - 1):
        refused(api.forward("a", x=zeros(*shape)), 422, "limit_exceeded")
    huge = factories.descriptor("lstm", 8192, 8192)
    refused(api.create("huge", huge), 422, "limit_exceeded", "max_weight_bytes")
    ok(api.get("a/layouts", steps=2**24, batch=2**10))

    assert ok(api.step("a", "s", zeros(2, 1)[:, 0], 1))["seq"] == 1
    assert "Traceback" not in server.log.read_text()
