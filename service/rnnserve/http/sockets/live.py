"""A live stream over a WebSocket. Binary messages hold its input and bring its output."""

import asyncio
from contextlib import ExitStack, suppress
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Receive, Scope, Send

from rnnserve.http.connections.connection import RESTART, TRY_LATER, UNCOUNTED_BYTES
from rnnserve.http.connections.socket_protocol import shortcut_of
from rnnserve.http.request import HttpRequest
from rnnserve.http.sockets.handshake import CLOSED, accept
from rnnserve.streams.live.stream import LiveStream
from rnnserve.support.resources.budget import Reservation
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import LiveOptions

_NORMAL = 1000  # the codes with which a WebSocket closes
_REFUSED = 1008
_FAILED = 1011

_LONGEST_TEXT = 256
_STOPPING = Problem("not_ready", "the server is stopping")


async def open_live(request: HttpRequest, name: str) -> ASGIApp:
    options = live_options(request)
    live = request.service.live
    model = await live.admit(name, options, request.caller.name)
    lifetime = ExitStack()
    stream = lifetime.enter_context(live.opened(name, model, options, request.memory))
    return LiveSocket(request, stream, lifetime)


def live_options(request: HttpRequest) -> LiveOptions:
    """A blank parameter counts as absent."""
    query = parse_qsl(request.scope["query_string"].decode("latin-1"))
    return encodings.validate(LiveOptions, dict(query))


class LiveSocket:
    """One task reads messages and one writes them, and each waits while the other side is slow.

    While nothing has to wait, packets go around both tasks, by the protocol's shortcut.
    """

    def __init__(self, request: HttpRequest, stream: LiveStream, lifetime: ExitStack) -> None:
        self._request = request
        self._connection = request.connection
        self._shortcut = shortcut_of(request.scope)
        self._stream = stream
        self._lifetime = lifetime
        self._has_room = asyncio.Event()
        self._unsent: asyncio.Queue[bytes | Problem | None] = asyncio.Queue()  # None is the end
        self._is_writing = False
        stream.listener = self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._lifetime as lifetime:
            lifetime.callback(delattr, self._stream, "listener")  # which refers back to it
            model = self._stream.model
            headers = [
                (b"rnnserve-version", model.served.version.encode()),
                (b"rnnserve-input-size", b"%d" % model.input_size),
            ]
            if not model.gives_samples:
                headers.append((b"rnnserve-values", b"%d" % model.output_size))
            if model.audio:
                headers.append((b"rnnserve-rate", b"%d" % model.audio.rate))
            await accept(scope, receive, send, headers)
            if self._connection:
                budget = self._request.service.budget
                self._connection.count_incoming(Reservation(budget, self._stream.owner))
            if self._shortcut:
                self._shortcut.divert(self._offer)
                lifetime.callback(self._shortcut.drop_diverted)
            writer = asyncio.create_task(self._write(send))
            lifetime.callback(writer.cancel)
            if await self._read(receive) == RESTART:
                self._stream.end(_STOPPING)
                await writer

    # What the stream calls.

    def on_output(self, data: bytes) -> None:
        if not self._is_writing and self._shortcut and self._shortcut.try_send_binary(data):
            return
        try:
            self._request.memory.add_now(2 * len(data))  # with the frame that is made of it
        except Problem as problem:
            self._stream.finish(problem.detached())
            return
        self._is_writing = True
        self._stream.pause()
        self._unsent.put_nowait(data)

    def on_room(self) -> None:
        self._has_room.set()

    def on_end(self, problem: Problem | None) -> None:
        self._unsent.put_nowait(problem)
        self._has_room.set()

    # Reading.

    async def _read(self, receive: Receive) -> int | None:
        """Returns the code with which the socket closed."""
        while True:
            event = await receive()
            if event["type"] != "websocket.receive":
                return event.get("code")
            if event.get("text") is None:
                self._take_packet(event.pop("bytes"))
            else:
                self._take_text(event.pop("text"))
            while self._stream.is_full:
                self._has_room.clear()
                await self._has_room.wait()

    def _offer(self, packet: bytes) -> bool:
        if self._stream.is_full:
            return False
        self._take_packet(packet)
        return True

    def _take_packet(self, packet: bytes) -> None:
        if self._connection:
            self._connection.take_incoming(len(packet))
        self._stream.feed(packet)

    def _take_text(self, text: str) -> None:
        if self._connection:
            self._connection.take_incoming(len(text))
        if _is_end(text):
            self._stream.end()
        else:
            detail = 'input goes in binary messages, and the only text is {"end": true}'
            self._stream.end(Problem("invalid_request", detail))

    # Writing.

    async def _write(self, send: Send) -> None:
        with suppress(*CLOSED):
            while isinstance(item := await self._unsent.get(), bytes):
                await self._send_output(send, item)
                del item  # or it would be kept until the next one
            await self._close(send, item)
        self._stream.finish(None)  # if the client has gone, this wakes the reader

    async def _send_output(self, send: Send, data: bytes) -> None:
        await send({"type": "websocket.send", "bytes": data})
        if self._connection and len(data) > UNCOUNTED_BYTES:
            await self._connection.drain()
        self._request.memory.give_back(2 * len(data))
        if self._unsent.empty():
            self._is_writing = False
            self._stream.resume()

    async def _close(self, send: Send, problem: Problem | None) -> None:
        if problem is _STOPPING:
            await send({"type": "websocket.close", "code": RESTART})
        elif problem is None:
            await send({"type": "websocket.close", "code": _NORMAL})
        else:
            request = self._request
            request.service.metrics.request(request.cell, "live_step", problem.status, 0)
            text = JSON.encode({"error": problem.details()}).decode()
            await send({"type": "websocket.send", "text": text})
            code = _close_code(problem)
            await send({"type": "websocket.close", "code": code, "reason": problem.code})


def _is_end(text: str) -> bool:
    try:
        return len(text) <= _LONGEST_TEXT and JSON.decode(text.encode()) == {"end": True}
    except Problem:
        return False


def _close_code(problem: Problem) -> int:
    if problem.is_temporary:
        return TRY_LATER
    return _FAILED if problem.status >= 500 else _REFUSED
