"""uvicorn's protocols, with fewer system calls for each small message."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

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

    def on_response_complete(self) -> None:
        self._corked.flush()  # a reply to HEAD has no body
        super().on_response_complete()

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._socket  # a frame is one write already
        super().handle_websocket_upgrade()


class SocketProtocol(WebSocketsSansIOProtocol):
    """Stops reading only when messages queue up. uvicorn stops and starts again for each one."""

    def send_receive_event_to_app(self) -> None:
        if self.read_paused or not self.queue.empty():
            super().send_receive_event_to_app()
            return
        self.read_paused = True  # which tells it that there is nothing to stop
        super().send_receive_event_to_app()
        self.read_paused = False
