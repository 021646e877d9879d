"""One HTTP request and its reply, as an ASGI application receives and sends them."""

import asyncio
import re
from collections.abc import Callable
from http import HTTPStatus

import msgspec
from starlette.types import Message, Scope
from uvicorn.server import ServerState

from rnnserve.http.connections.connection import Connection

Headers = list[tuple[bytes, bytes]]

_MOST_UNREAD_BYTES = 2**16  # of a body, past which the socket waits for the application
_JOINED_BYTES = 2**18  # a body up to this size leaves in one write with its head

_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus
}
_BODILESS = HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
CLOSE = b"connection", b"close"


def head_of(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def reply_head(status: int, headers: Headers) -> bytes:
    return head_of(_STATUS_LINES[status], headers)


class Exchange(msgspec.Struct, eq=False):
    """It is itself the application's `send`, so that a `Reply` can reach `send_whole`."""

    scope: Scope
    keeps_alive: bool  # whether the connection stays open after the reply
    connection: Connection
    server: ServerState
    on_answered: Callable[[], None]

    # The request's body.
    unread: list[bytes] = []
    unread_bytes: int = 0
    is_received: bool = False
    is_read: bool = False  # to its end, by the application
    is_asked_for: bool = False
    next_event: asyncio.Future[None] | None = None  # for which `receive` waits

    # The reply.
    start: Message | None = None  # held back, to be written with the body
    unsent_bytes: int | None = None  # of the length that its head has declared
    has_head_left: bool = False
    is_answered: bool = False

    # What the protocol calls.

    def add_to_body(self, data: bytes) -> None:
        self.unread.append(data)
        self.unread_bytes += len(data)
        if self.unread_bytes > _MOST_UNREAD_BYTES:
            self.connection.pause_reading()
        if self.next_event:
            self.wake()

    def end_body(self) -> None:
        self.is_received = True
        if self.next_event:
            self.wake()

    def wake(self) -> None:
        if self.next_event and not self.next_event.done():
            self.next_event.set_result(None)

    def awaits_continue(self) -> bool:
        """Whether the client is waiting for our word before it sends the body."""
        if self.is_received or self.is_asked_for or self.has_head_left:
            return False
        if self.scope["http_version"] == "1.0":  # which has no such word
            return False
        expected = dict(self.scope["headers"]).get(b"expect", b"")
        return bool(expected.lower() == b"100-continue")

    # What the application calls.

    async def receive(self) -> Message:
        """A body that has arrived is given even if its client has left since."""
        if self.awaits_continue():
            self.connection.write(reply_head(HTTPStatus.CONTINUE, []))
        self.is_asked_for = True
        while not self.is_answered:
            if self.is_received and not self.is_read:
                self.is_read = True
            elif self.connection.is_lost:
                break
            elif not self.unread:
                self.next_event = self.connection.loop.create_future()
                await self.next_event
                continue
            body = b"".join(self.unread)
            self.unread.clear()
            self.unread_bytes = 0
            self.connection.resume_reading()
            return {"type": "http.request", "body": body, "more_body": not self.is_read}
        return {"type": "http.disconnect"}

    def fits(self, size: int) -> bool:
        """Whether `send_whole` can send a body of this size."""
        is_plain = self.keeps_alive and self.is_received and self.scope["method"] != "HEAD"
        return is_plain and size <= _JOINED_BYTES and self.connection.is_writable

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        """A reply without ASGI's messages. It returns when the bytes have left.

        The headers are taken on trust: they must give its length, and not close the connection.
        """
        head = head_of(_STATUS_LINES[status], self.server.default_headers + headers)
        self.connection.write(head + body)
        self.has_head_left = True
        if not self.connection.is_writable:
            await self.connection.drain()
        self._finish()

    async def __call__(self, message: Message) -> None:
        """Each part of a reply waits until those before it have left."""
        if self.is_answered:
            raise RuntimeError(f"{message['type']} follows the reply's end")
        if message["type"] == "http.response.start":
            self.start = message
            return
        await self.connection.drain()
        self._write(b"" if self.scope["method"] == "HEAD" else message.get("body", b""))
        if not message.get("more_body"):
            if self.unsent_bytes:  # the next reply would pass for the rest of this one
                self.keeps_alive = False
            self._finish()

    def _write(self, body: bytes | memoryview) -> None:
        head = b"" if self.has_head_left else self._checked_head()
        self.has_head_left = True
        if self.unsent_bytes is not None:
            self.unsent_bytes -= len(body)
        if head and len(body) <= _JOINED_BYTES:
            self.connection.write(head + body)
            return
        for piece in filter(None, (head, body)):
            self.connection.write(piece)

    def _checked_head(self) -> bytes:
        """It also settles where the body ends, and whether the connection ends there too."""
        assert self.start is not None
        status = self.start["status"]
        headers = [*self.server.default_headers, *self.start.get("headers", ())]
        if _CONTROL_CHARACTER.search(b"".join(map(b"".join, headers))):
            raise RuntimeError("a header of the reply holds a control character")
        length = dict(headers).get(b"content-length")
        if status not in _BODILESS and self.scope["method"] != "HEAD":
            if length is None:
                self.keeps_alive = False
            else:
                self.unsent_bytes = int(length)
        if self.awaits_continue():  # its client may now send the body, or its next request
            self.keeps_alive = False
        if CLOSE in headers:
            self.keeps_alive = False
        elif not self.keeps_alive:
            headers.append(CLOSE)
        return reply_head(status, headers)

    def _finish(self) -> None:
        self.is_answered = True
        if self.next_event:
            self.wake()
        self.on_answered()
