"""What one WebSocket can cost the others, whatever its client sends or leaves unread."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from websockets.frames import Opcode

from rnnserve.http import websocket
from rnnserve.http.connections.socket_protocol import MAX_UNREAD_PONGS
from rnnserve.service import running
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from tests import factories
from tests.service.api import ok, pack, unpack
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
