"""uvicorn's HTTP protocol, with a reply's head and body sent in one system call."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGE = 2**16  # bytes, past which joining costs more than another call


class _Corked:
    """A transport that holds a successful reply's head until its body, even an empty one, comes."""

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


class CorkedProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = cast(asyncio.Transport, _Corked(transport))

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._socket  # a frame is one write already
        super().handle_websocket_upgrade()
