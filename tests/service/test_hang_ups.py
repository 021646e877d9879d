"""What becomes of a request whose caller leaves, or does not read its reply."""

import asyncio
import gzip
import socket
import threading

import numpy as np
import pytest
from websockets.frames import Opcode

from rnnserve.models.catalogue import Catalogue
from rnnserve.models.inference import Inference
from tests import factories
from tests.service.api import ok, pack, refused
from tests.service.links import HANDSHAKE, frame
from tests.service.servers import wait_until

MIB = 2**20
WIDE = factories.descriptor("rnn", 1, 64)
LONG = np.ones((2**16, 1), np.float32)  # 16 MiB come back, which is more than sockets buffer


def request(method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/msgpack\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def linked(api, first):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    link.settimeout(30)
    link.connect(("127.0.0.1", api.http.port))
    link.sendall(first)
    return link


def websocket(api):
    link = linked(api, HANDSHAKE)
    assert link.recv(4096).startswith(b"HTTP/1.1 101")
    return link


def used(api):
    return api.http.app_state["service"].budget.used


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/cells/a/forward", pack({"x": LONG[:2, None]})),
        ("/v1/cells/a/forward", pack({"x": LONG[:20_000, None]})),  # uvicorn stops reading at it
        (
            "/v2/models/a/infer",
            b'{"inputs": [{"name": "x", "shape": [1, 1, 1], "datatype": "FP32", "data": [1]}]}',
        ),
    ],
    ids=["small", "large", "v2"],
)
def test_a_hang_up_cancels_the_request(api, monkeypatch, path, body):
    api.serve("a", WIDE)
    started, cancelled = threading.Event(), threading.Event()

    async def for_ever(*_):
        started.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    monkeypatch.setattr(Inference, "run", for_ever)
    with linked(api, request("POST", path, body)):
        assert started.wait(30)
        assert used(api) >= len(body)
    assert cancelled.wait(30)
    assert 'status="499"' in api.http.get("/metrics").text
    wait_until(lambda: not used(api))


def test_an_upload_that_has_arrived_is_finished_after_a_hang_up(api, monkeypatch):
    before = api.serve("a", WIDE).version
    interface, started, go_on = Catalogue.interface, threading.Event(), threading.Event()

    async def slow_interface(*args):  # which comes before the body is read
        started.set()
        await asyncio.to_thread(go_on.wait, 30)
        return await interface(*args)

    monkeypatch.setattr(Catalogue, "interface", slow_interface)
    body = pack(factories.weights(WIDE, seed=1))
    with linked(api, request("PUT", "/v1/cells/a/weights", body)) as link:
        assert started.wait(30)
        link.shutdown(socket.SHUT_WR)
        assert link.recv(1) == b""  # the server has seen it leave
    go_on.set()
    wait_until(lambda: ok(api.get("a"))["version"] != before, 30)


def test_an_upload_that_is_cut_short_changes_nothing(api):
    before = api.serve("a", WIDE).version
    body = pack(factories.weights(WIDE, seed=1))
    with linked(api, request("PUT", "/v1/cells/a/weights", body)[:-1]):
        wait_until(lambda: used(api) == len(body) - 1, 30)
    wait_until(lambda: not used(api), 30)
    assert ok(api.get("a"))["version"] == before


def test_a_closed_websocket_drops_its_queued_steps(api):
    api.serve("a", WIDE)
    ok(api.open("a", "s"))
    step = frame(Opcode.BINARY, pack({"stream": "s", "x": LONG[:1], "seq": "any"}))
    with websocket(api) as link:
        link.sendall(step + step * 999 + frame(Opcode.CLOSE))
        while link.recv(2**16):
            pass
    assert ok(api.step("a", "s", LONG[:1], "any"))["seq"] < 100
    wait_until(lambda: not used(api), 30)


def unread_reply(api, transport):
    api.serve("a", WIDE)
    if transport == "http":
        link = linked(api, request("POST", "/v1/cells/a/forward", pack({"x": LONG[:, None]})))
    else:
        ok(api.open("a", "s"))
        link = websocket(api)
        link.sendall(frame(Opcode.BINARY, pack({"stream": "s", "x": LONG, "seq": 1})))
    while link.recv(1, socket.MSG_PEEK) == b"\x89":  # a ping
        link.recv(6)
    return link


@pytest.mark.parametrize("transport", ["http", "websocket"])
def test_a_reply_is_charged_until_it_has_left(api, transport):
    with unread_reply(api, transport) as link:
        ok(api.http.get("/healthz"))
        assert used(api) >= 16 * MIB
        assert len(link.makefile("rb").read(16 * MIB)) == 16 * MIB
        wait_until(lambda: not used(api), 30)


@pytest.mark.parametrize("transport", ["http", "websocket"])
def test_a_reply_that_is_never_read_ends_with_its_connection(start_app, transport):
    api = start_app(client_timeout=0.5)
    with unread_reply(api, transport) as link:
        wait_until(lambda: not used(api), 30)
        assert len(link.makefile("rb").read()) < 16 * MIB


def test_an_unfinished_websocket_message_is_charged(api):
    api.serve("a", WIDE)
    with websocket(api) as link:
        link.sendall(frame(Opcode.BINARY, bytes(2 * MIB))[:MIB])
        wait_until(lambda: used(api) == MIB, 30)
    wait_until(lambda: not used(api), 30)


def test_a_body_past_the_budget_is_refused_unread_and_also_when_inflated(start_app):
    api = start_app(max_memory_bytes=4 * MIB)
    with linked(api, request("POST", "/v1/cells/a/forward", bytes(5 * MIB))[:200]) as link:
        assert link.recv(12) == b"HTTP/1.1 422"
    chunks = iter([bytes(MIB)] * 5)
    refused(api.http.post("/v1/cells/a/forward", content=chunks), 422, "limit_exceeded", "memory")
    bomb = gzip.compress(bytes(5 * MIB))
    reply = api.http.post("/v2/models/a/infer", content=bomb, headers={"content-encoding": "gzip"})
    assert "max_memory_bytes" in reply.json()["error"]
    wait_until(lambda: not used(api), 30)
