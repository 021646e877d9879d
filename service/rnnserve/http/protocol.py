"""uvicorn's protocols, with fewer system calls for each small message."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from starlette.responses import Response
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

PROTOCOL = "protocol"  # in a request's state: the `CorkedProtocol` that it came by
LISTENERS = "listeners"  # in a WebSocket's state: a list for the application's `Listener`

# Is offered a binary message that no other waits before. If it declines, ASGI's way is taken.
Listener = Callable[[bytes], bool]

_LARGE = 2**16  # bytes, past which joining costs more than another call


class _Corked:
    """A transport that holds a successful reply's head until its body, or its end, comes."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        head, self._head = self._head, b""
        if not head and data.startswith(b"HTTP/1.1 2"):
            self._head = data
        elif len(data) <= _LARGE:
            self._transport.write(head + data)
        else:
            self._transport.writelines((head, data))

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class CorkedProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket, self._corked = transport, _Corked(transport)
        self.transport = cast(asyncio.Transport, self._corked)
        self.app_state = self.app_state | {PROTOCOL: self}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state = {}  # which would keep it until a full collection

    def send_at_once(self, scope: Scope, reply: Response) -> bool:
        """In the usual case, skip ASGI's messages and the checks of our own headers.

        It sets no timer for an idle connection either, which `HttpConnection` does without.
        """
        cycle = self.cycle
        if (
            id(cycle.scope) != id(scope)  # another request is pipelined behind it
            or reply.status_code != 200
            or len(reply.body) > _LARGE
            or not cycle.keep_alive
            or cycle.disconnected
            or self.flow.write_paused
            or self.flow.read_paused
        ):
            return False
        headers = b"\r\n".join(map(b": ".join, cycle.default_headers + reply.raw_headers))
        self._socket.write(b"".join((STATUS_LINE[200], headers, b"\r\n\r\n", reply.body)))
        cycle.response_started = cycle.response_complete = True
        return True

    def on_response_complete(self) -> None:
        self._corked.flush()  # a reply to HEAD has no body
        super().on_response_complete()

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._socket  # a frame is one write already
        del self.app_state[PROTOCOL]
        super().handle_websocket_upgrade()
        del self.parser  # which refers back to it, and would keep it until a collection


class SocketProtocol(WebSocketsSansIOProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._listeners: list[Listener] = []
        self.app_state = self.app_state | {LISTENERS: self._listeners}

    def send_receive_event_to_app(self) -> None:
        """Stops reading only when messages queue up. uvicorn stops and starts for each one."""
        if self.read_paused or not self.queue.empty():
            super().send_receive_event_to_app()
        elif self._is_taken_at_once():
            self.frames = []
        else:
            self.read_paused = True  # which tells it that there is nothing to stop
            super().send_receive_event_to_app()
            self.read_paused = False

    def _is_taken_at_once(self) -> bool:
        if self.close_sent or self.curr_msg_data_type != "bytes" or not self._listeners:
            return False
        return self._listeners[0](b"".join(self.frames))
