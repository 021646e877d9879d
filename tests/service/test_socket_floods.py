"""What one WebSocket can cost the others, whatever its client sends or leaves unread."""

import asyncio
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import uvicorn
from uvicorn.server import ServerState
from websockets.frames import Frame, Opcode

from rnnserve.http import websocket
from rnnserve.http.connections import MAX_UNREAD_PONGS, SocketConnection
from rnnserve.service import running
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from tests import factories
from tests.service.api import ok, pack, unpack
from tests.service.test_supervision import HANDSHAKE, open_socket


def frame(opcode, data=b"", fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


@pytest.fixture
async def link():
    """An open connection on a mock transport, and the events that its application gets."""
    events = asyncio.Queue()

    async def app(scope, receive, send):
        await send({"type": "websocket.accept"})
        while True:
            events.put_nowait(event := await receive())
            if event["type"] == "websocket.disconnect":
                return

    state, transport = ServerState(), Mock(asyncio.Transport)
    transport.is_closing.return_value, transport.get_extra_info.return_value = False, None
    connection = SocketConnection(uvicorn.Config(app, log_config=None), state, {"service": Mock()})
    connection.connection_made(transport)
    connection.data_received(HANDSHAKE)
    await events.get()
    yield SimpleNamespace(connection=connection, transport=transport, events=events)
    connection.connection_lost(None)
    await asyncio.gather(*state.tasks)


@pytest.mark.anyio
@pytest.mark.parametrize("piece", [b"", b"ab"])
async def test_tiny_fragments_hold_no_more_than_their_bytes(link, piece):
    fragments = frame(Opcode.CONT, piece, fin=False) * 10_000
    link.connection.data_received(frame(Opcode.BINARY, b"<", fin=False))
    tracemalloc.start()
    try:
        for _ in range(5):
            link.connection.data_received(fragments)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 50_000 * (len(piece) + 1)
    link.connection.data_received(frame(Opcode.CONT, b">"))
    assert (await link.events.get())["bytes"] == b"<" + piece * 50_000 + b">"


@pytest.mark.anyio
async def test_a_client_that_pings_and_does_not_read_is_dropped(link):
    connection, pings = link.connection, frame(Opcode.PING) * MAX_UNREAD_PONGS
    for _ in range(2):
        connection.resume_writing()
        connection.data_received(pings)
        connection.pause_writing()
        connection.data_received(pings)
    link.transport.abort.assert_not_called()
    connection.data_received(frame(Opcode.PING))
    link.transport.abort.assert_called_once()


@pytest.mark.anyio
@pytest.mark.parametrize("messages", [0, 2])
async def test_others_get_a_turn_after_a_full_read(link, messages):
    link.connection.data_received(frame(Opcode.PONG) * 40_000 + frame(Opcode.BINARY) * messages)
    link.transport.pause_reading.assert_called_once()
    link.transport.resume_reading.assert_not_called()
    await asyncio.sleep(0)
    link.transport.resume_reading.assert_called_once()


@pytest.mark.anyio
async def test_others_get_a_turn_among_bad_messages(data_dir):
    count, replies = 3 * websocket.MAX_UNANSWERED, []
    events = [{"type": "websocket.disconnect"}]
    events += [{"type": "websocket.receive", "bytes": b"\x01"}] * count + [{}]

    async def receive():
        return events.pop()

    async def send(event):
        if "bytes" in event:
            replies.append(unpack(event["bytes"])["error"]["code"])

    async with running(Settings(data_dir=data_dir)) as service:
        steps = websocket.StepSocket(service, "a", ANYONE)
        task = asyncio.create_task(steps({"state": {}}, receive, send))
        await asyncio.sleep(0)
        assert len(events) == count - websocket.MAX_UNANSWERED + 1  # and the disconnect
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
