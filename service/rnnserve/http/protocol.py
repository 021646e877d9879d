"""uvicorn's HTTP protocol, with a reply's head and body sent in one system call."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGE = 2**16  # bytes, past which joining costs more than another call


class _Corked:
    """A transport that sends what was written in one turn of the loop together."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._pending = transport, b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._pending) + len(data) > _LARGE:
            self._flush()
            self._transport.write(data)
            return
        if not self._pending:
            self._call_soon(self._flush)
        self._pending += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        data, self._pending = self._pending, b""
        if data and not self.is_closing():
            self._transport.write(data)


class CorkedProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = cast(asyncio.Transport, _Corked(transport))

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._socket  # a frame is one write already
        super().handle_websocket_upgrade()
