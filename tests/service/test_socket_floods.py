"""What one WebSocket can cost the others, whatever its client sends or leaves unread."""

import asyncio
import json
import tracemalloc

import numpy as np
import pytest
from websockets.frames import Opcode
from websockets.sync.client import connect

from rnnserve.http import websocket
from rnnserve.http.connections.socket_protocol import MAX_UNREAD_PONGS
from rnnserve.service import running
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.encodings import JSON
from tests import factories
from tests.service.api import assert_same_bits, ok, pack, unpack
from tests.service.links import HANDSHAKE, Link, frame
from tests.service.test_supervision import open_socket

TIMEOUT = 0.02


@pytest.fixture
async def link(request):
    """An open WebSocket. Its application takes each event once the one before has been got."""
    events = asyncio.Queue(1)

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        while (event := await receive())["type"] != "websocket.disconnect":
            if not link.is_closed:
                await events.put(event)

    link = Link(app, client_timeout=getattr(request, "param", 60))
    link.events = events
    link.send(HANDSHAKE)
    await events.get()
    yield link
    link.close()
    while not events.empty():
        events.get_nowait()
    await link.idle()


@pytest.mark.anyio
@pytest.mark.parametrize("piece", [b"", b"ab"])
async def test_tiny_fragments_hold_no_more_than_their_bytes(link, piece):
    fragments = frame(Opcode.CONT, piece, fin=False) * 10_000
    link.send(frame(Opcode.BINARY, b"<", fin=False))
    tracemalloc.start()
    try:
        for _ in range(5):
            link.send(fragments)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 50_000 * (len(piece) + 1)
    link.send(frame(Opcode.CONT, b">"))
    assert (await link.events.get())["bytes"] == b"<" + piece * 50_000 + b">"


@pytest.mark.anyio
async def test_a_client_that_pings_and_does_not_read_is_dropped(link):
    pings = frame(Opcode.PING) * MAX_UNREAD_PONGS
    for _ in range(2):
        link.connection.resume_writing()
        link.send(pings)
        link.connection.pause_writing()
        link.send(pings)
    assert not link.is_closed
    link.send(frame(Opcode.PING))
    assert link.is_aborted


@pytest.mark.anyio
async def test_others_get_a_turn_after_a_full_read(link):
    link.send(frame(Opcode.PONG) * 40_000)
    assert link.is_paused
    await asyncio.sleep(0)
    assert not link.is_paused


@pytest.mark.anyio
@pytest.mark.parametrize("link", [TIMEOUT], indirect=True)
async def test_a_pong_is_not_awaited_while_the_server_does_not_read(link):
    for _ in range(4):
        link.send(frame(Opcode.BINARY))
    assert link.is_paused
    await asyncio.sleep(10 * TIMEOUT)
    assert b"\x89\x04" in link.written  # a ping
    assert not link.is_closed

    for _ in range(4):
        await link.events.get()
    assert not link.is_paused
    async with asyncio.timeout(10):
        while not link.is_aborted:
            await asyncio.sleep(TIMEOUT)


@pytest.mark.anyio
async def test_others_get_a_turn_among_bad_messages(data_dir):
    count, replies = 3 * websocket.MAX_UNANSWERED, []
    events = [{"type": "websocket.disconnect"}]
    events += [{"type": "websocket.receive", "bytes": b"\x01"} for _ in range(count)]
    events += [{"type": "websocket.connect"}]

    async def receive():
        while len(events) == 1 and len(replies) < count:
            await asyncio.sleep(0)
        return events.pop()

    async def send(event):
        if "bytes" in event:
            replies.append(unpack(event["bytes"])["error"]["code"])

    async with running(Settings(data_dir=data_dir)) as service:
        steps = websocket.StepSocket(service, "a", ANYONE)
        task = asyncio.create_task(steps({"state": {}}, receive, send))
        await asyncio.sleep(0)
        assert count - websocket.MAX_UNANSWERED < len(events) < count
        await task
    assert replies == ["invalid_request"] * count


def test_steps_of_every_form_keep_their_order_in_one_burst(api):
    """Tiny binary ones take the shortcut, and must overtake none of the others."""
    cell = api.serve("a")
    ok(api.open("a", "s"))
    forms = np.random.default_rng(0).choice(["tiny", "many", "text", "large", "fragments"], 300)
    forms[100:200] = "tiny"
    ends = np.cumsum(np.where(forms == "large", 300, 1))
    x = factories.inputs(cell.descriptor, steps=ends[-1], batch=1)["x"]
    wire = b""
    for seq, (form, chunk) in enumerate(zip(forms, np.split(x, ends[:-1]), strict=True), 1):
        step = {"id": seq, "stream": "s", "x": chunk[:, 0], "seq": seq}
        if form == "many":
            step = {"id": seq, "streams": ["s"], "x": chunk, "seq": [seq]}
        if form == "text":
            wire += frame(Opcode.TEXT, JSON.encode(step))
        elif form == "fragments":
            wire += frame(Opcode.BINARY, pack(step), fin=False) + frame(Opcode.CONT)
        else:
            wire += frame(Opcode.BINARY, pack(step))
    with connect(f"ws://127.0.0.1:{api.http.port}/v1/cells/a/ws", proxy=None) as client:
        client.socket.sendall(wire)
        messages = [client.recv(60) for _ in forms]
    replies = [json.loads(each) if isinstance(each, str) else unpack(each) for each in messages]
    replies.sort(key=lambda reply: reply["id"])
    y = np.concatenate([np.ravel(reply["y"]) for reply in replies], dtype=np.float32)
    assert_same_bits(y, cell.forward(x).y.ravel())


def test_a_stop_leaves_a_client_that_does_not_read_without_a_traceback(start_server):
    server = start_server(shutdown_timeout=1)
    server.api.serve("a", factories.descriptor("rnn", 1, 64))
    ok(server.api.open("a", "s"))
    step = {"stream": "s", "x": np.ones((4096, 1), np.float32), "seq": "any"}  # 1 MiB comes back
    with open_socket(server) as client:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            client.sendall(frame(Opcode.BINARY, pack(step)) * 2000)
        server.stop()
    assert server.process.returncode == 0
    assert "Traceback" not in server.log.read_text()
