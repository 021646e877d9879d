"""Each limit refuses by name, and what is refused or allowed takes bounded memory."""

import gc
import gzip
import io
import json
import resource
import socket
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tests import factories
from tests.service.api import JSON, MSGPACK, listed, ok, pack, refused

LSTM = factories.descriptor()
LSTM_BYTES = sum(array.nbytes for array in factories.weights(LSTM).values())
MIB = 2**20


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


def servers_peak(api, path, message, encoding):
    """The server is in this process, so the client must allocate nothing while it is measured."""
    body = json.dumps(listed(message)).encode() if encoding == JSON else pack(message)
    head = (
        f"POST /v1/cells/{path} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n"
        f"content-type: {encoding}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    request = head.encode() + body
    reply = bytearray(4 * MIB)
    with socket.create_connection(("127.0.0.1", api.http.port)) as link:
        gc.collect()  # empties Python's lists of free objects, whose reuse would not be traced
        tracemalloc.start()
        try:
            link.sendall(request)
            link.recv_into(reply, 0, socket.MSG_WAITALL)  # until the server closes
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert reply.startswith(b"HTTP/1.1 200")
    return peak


@pytest.mark.parametrize("encoding", [JSON, MSGPACK])
@pytest.mark.parametrize("route", ["forward", "streams/s/step"])
def test_ten_times_the_request_takes_at_most_ten_times_the_memory(api, route, encoding):
    api.serve("a")
    ok(api.open("a", "s"))

    def peak(steps):
        x = factories.inputs(LSTM, steps, 1)["x"]
        message = {"x": x} if route == "forward" else {"x": x[:, 0], "seq": "any"}
        ok(api.send("POST", f"a/{route}", message, encoding))  # compiles and plans
        # The server's periodic work may fall into one measurement, and can only add to it.
        return min(servers_peak(api, f"a/{route}", message, encoding) for _ in range(3))

    assert peak(2000) <= 10 * peak(200)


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
