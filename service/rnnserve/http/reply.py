"""A reply whose body is ready."""

import asyncio
from collections.abc import Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rnnserve.http.connections.connection import UNCOUNTED_BYTES
from rnnserve.http.connections.exchange import Exchange

Body = bytes | list[bytes | memoryview]  # pieces are sent in order, and never joined

_SLICE_BYTES = 2**18


class Reply(Response):
    """A Starlette response that is cheap to make, and is sent no faster than it is read.

    Sending ends when the bytes have left, so that their memory can be counted until then.
    """

    def __init__(self, body: Body, media_type: str, status: int = 200) -> None:
        self.status_code = status
        self.background = None
        self.size = sum(map(len, body)) if isinstance(body, list) else len(body)
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % self.size),
        ]
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Middleware has a `send` of its own, and so sees the messages. A refusal may have to close.
        body = self._body
        is_success = self.status_code < 300
        if is_success and type(send) is Exchange and type(body) is bytes and send.fits(self.size):
            await send.send_whole(self.status_code, self.raw_headers, body)
        else:
            await self._send_messages(scope, send)

    async def _send_messages(self, scope: Scope, send: Send) -> None:
        # A WebSocket's handshake is refused with the same messages under other names.
        if scope["type"] == "http":
            start, part = "http.response.start", "http.response.body"
        else:
            start, part = "websocket.http.response.start", "websocket.http.response.body"
        await send({"type": start, "status": self.status_code, "headers": self.raw_headers})
        if self.size <= UNCOUNTED_BYTES and not isinstance(self._body, list):
            await send({"type": part, "body": self._body})
            return
        takes_views = type(send) is Exchange  # ASGI itself asks for bytes
        for number, view in enumerate(self._slices()):
            data = view if takes_views else bytes(view)
            if number:
                await asyncio.sleep(0)  # `send` never waits for a client that keeps up
            await send({"type": part, "body": data, "more_body": True})
        await send({"type": part, "body": b""})  # waits until the last slice has left

    def _slices(self) -> Iterator[memoryview]:
        for piece in self._body if isinstance(self._body, list) else [self._body]:
            for start in range(0, len(piece), _SLICE_BYTES):
                yield memoryview(piece)[start : start + _SLICE_BYTES]
