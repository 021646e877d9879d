"""uvicorn's WebSocket protocol, mended, and with a shortcut for small binary messages.

It knows uvicorn's insides. Before allowing a new release, run the service's tests.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Close, Frame, Opcode
from websockets.http11 import Request
from websockets.speedups import apply_mask

from rnnserve.http.connections.connection import RESTART, TRY_LATER, UNCOUNTED_BYTES, Connection
from rnnserve.wire.problems import Problem

MAX_UNREAD_PONGS = 1024  # for a client whose buffers are full already
_SHORTCUT = "rnnserve.shortcut"  # in a socket's scope's state: a weak reference to its protocol

_LEAST_FRAGMENT = 1024  # bytes
_FRAMES_PER_TURN = 32  # after which other connections are served

# A frame's first two bytes (RFC 6455, section 5.2).
_WHOLE_BINARY = 0x82  # a binary message in one frame
_MASKED = 0x80
_SIZE_IN_2_BYTES = 126
_SIZE_IN_8_BYTES = 127


class _MendedProtocol(WebSocketsSansIOProtocol):
    """Bounds what a client can make it hold, and lets the application finish at a stop."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._connection = cast(Connection, transport)
        self._silent_periods = 0
        self._unread_pongs = 0

    def handle_cont(self, event: Frame) -> None:
        """Joins tiny fragments, which would hold much more memory than is counted."""
        if len(self.frames[-1]) < _LEAST_FRAGMENT:
            event.data = b"".join((self.frames.pop(), event.data))
        super().handle_cont(event)

    def handle_ping(self) -> None:
        """Pongs are written even if the client reads nothing."""
        if self._connection.is_writable:
            self._unread_pongs = 0
        elif self._unread_pongs < MAX_UNREAD_PONGS:
            self._unread_pongs += 1
        elif not self._connection.is_closing():
            self._connection.abort()
        super().handle_ping()

    def check_client(self, received: int, is_sending: bool) -> None:
        """Replaces uvicorn's time-out for a pong, which runs on while we are not reading."""
        if received or is_sending or not self._connection.is_reading():
            self._silent_periods = 0
            return
        self._silent_periods += 1
        if self._silent_periods == 2:  # a ping left in the first, and had the second for its pong
            self._connection.abort()

    def turn_away(self, problem: Problem) -> None:
        if self.handshake_complete and not self.close_sent:
            reason = problem.detail[:120]  # all that a close frame holds
            frame = Frame(Opcode.CLOSE, Close(TRY_LATER, reason).serialize())
            self._connection.write(frame.serialize(mask=False))

    def shutdown(self) -> None:
        """uvicorn would close at once, and leave the steps that were taken unanswered."""
        if self.handshake_complete and not self.close_sent:
            self.close_timeout = 1
            self.queue.put_nowait({"type": "websocket.disconnect", "code": RESTART})
        else:
            super().shutdown()


class WebSocketProtocol(_MendedProtocol):
    """Its shortcut spares a small binary message the general parser, a queue and two tasks."""

    _offer: Callable[[bytes], bool] | None = None
    _most_offered = 0  # bytes
    _unparsed = b""
    _is_resting = False  # until its next turn
    _frame_rest = 0  # bytes of the current frame that the general parser has yet to get

    def divert(self, offer: Callable[[bytes], bool], most_bytes: int = sys.maxsize) -> None:
        """From now on, `offer` gets binary messages first. Those it declines go to `receive`."""
        self._offer = offer
        self._most_offered = min(most_bytes, self.config.ws_max_size)

    def drop_diverted(self) -> None:
        """For an application that takes no more messages."""
        self.divert(lambda _: True)

    def try_send_binary(self, data: bytes) -> bool:
        """Whether it was sent. If not, it must go through `send`."""
        size = len(data)
        if size > UNCOUNTED_BYTES or self.close_sent or not self.writable.is_set():
            return False
        if size < _SIZE_IN_2_BYTES:
            head = bytes((_WHOLE_BINARY, size))
        else:
            head = bytes((_WHOLE_BINARY, _SIZE_IN_2_BYTES)) + size.to_bytes(2)
        self._connection.write(head + data)
        return True

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["state"][_SHORTCUT] = weakref.ref(self)

    def data_received(self, data: bytes) -> None:
        if self._offer is None:
            super().data_received(data)
        else:
            self._unparsed += data
            if not self._is_resting:
                self._parse()

    async def receive(self) -> Any:
        event = await super().receive()
        if self._unparsed:
            self._rest()
        return event

    def _rest(self) -> None:
        if not self._is_resting:
            self._is_resting = True
            self._connection.set_backlogged(True)
            self.loop.call_soon(self._go_on)

    def _go_on(self) -> None:
        self._is_resting = False
        if self._parse():
            self._connection.set_backlogged(False)

    def _parse(self) -> bool:
        """Returns whether it has caught up. Until it has, the socket is not read."""
        data = self._unparsed
        start = 0
        frames = 0
        while start < len(data) and not self._connection.is_closing():
            if frames == _FRAMES_PER_TURN:
                self._rest()
                break
            size = self._parse_frame(data, start)
            if size is None:
                self._connection.set_backlogged(True)
                self._unparsed = data[start:]
                return False
            if not size:
                break
            start += size
            frames += 1
        self._unparsed = data[start:]
        return not self._is_resting

    def _parse_frame(self, data: bytes, start: int) -> int | None:
        """Returns how many bytes it has used: none, if they end within a frame's head.

        None means that the application must first take what waits in the queue.
        """
        queued = 0 if self.close_sent else self.queue.qsize()
        if queued >= _FRAMES_PER_TURN:
            return None
        if not self._frame_rest:
            payload, end = _extent_of_frame(data, start)
            if payload > len(data):
                return 0
            is_binary = data[start] == _WHOLE_BINARY and end <= len(data)
            is_wanted = data[start + 1] & _MASKED and end - payload <= self._most_offered
            if is_binary and is_wanted and not self.frames:  # and it is amid no other's fragments
                if queued:  # which it must not overtake
                    return None
                assert self._offer is not None
                if self._offer(apply_mask(data[payload:end], data[payload - 4 : payload])):
                    return end - start
            self._frame_rest = end - start
        piece = data[start : start + self._frame_rest]
        self._frame_rest -= len(piece)
        super().data_received(piece)
        return len(piece)


def shortcut_of(scope: Scope) -> WebSocketProtocol | None:
    """Other servers give none."""
    reference = scope["state"].get(_SHORTCUT)
    return reference() if reference else None


def _extent_of_frame(data: bytes, start: int) -> tuple[int, int]:
    """Where its payload begins and ends. If its head is cut short, both are past the data."""
    if start + 2 > len(data):
        return start + 2, start + 2
    second = data[start + 1]
    size = second & ~_MASKED
    payload = start + 2
    if size >= _SIZE_IN_2_BYTES:
        payload += 8 if size == _SIZE_IN_8_BYTES else 2
        size = int.from_bytes(data[start + 2 : payload])
    if second & _MASKED:
        payload += 4
    return payload, payload + size
