"""One request as its handler sees it: who sent it, its body, and how to make its reply."""

import io
from collections.abc import Awaitable, Mapping
from functools import lru_cache
from time import perf_counter
from typing import Any

from pydantic import BaseModel
from starlette.types import Receive, Scope

from rnnserve.http.connections.connection import CONNECTION, UNCOUNTED_BYTES, Connection
from rnnserve.http.reply import Body, Reply
from rnnserve.service import Service
from rnnserve.support.keys import Caller
from rnnserve.support.resources.budget import Reservation
from rnnserve.support.resources.messages import LOOP_BODY_BYTES
from rnnserve.support.resources.requester import Requester
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, PROBLEM_JSON, Encoding
from rnnserve.wire.problems import Problem

OCTET_STREAM = "application/octet-stream"
JSON_LENGTH = b"inference-header-content-length"  # on /v2, where bytes follow the JSON

_QUICK_BYTES = 2**14  # which take less time to parse than to refuse
_UNTOUCHED_BYTES = 2**25  # so many zeros come from the system, and take no memory until written

_ENCODINGS = {
    JSON.media_type: JSON,
    MSGPACK.media_type: MSGPACK,
    "application/vnd.msgpack": MSGPACK,
    "application/x-msgpack": MSGPACK,
}


@lru_cache(maxsize=64)
def _first_named(header: bytes | None) -> Encoding | None:
    """The first of our encodings in a Content-Type or Accept header."""
    for entry in (header or b"").decode("latin-1").lower().split(","):
        media_type = entry.partition(";")[0].strip()
        if media_type in _ENCODINGS:
            return _ENCODINGS[media_type]
    return None


class RequestHead:
    """A request's method, path and headers. Those that repeat them on a connection share one."""

    def __init__(self, scope: Scope) -> None:
        self._fields = scope["headers"]
        self.method: str = scope.get("method", "WEBSOCKET")
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(self._fields)
        self.sent = _first_named(self.headers.get(b"content-type"))
        self.accepted = _first_named(self.headers.get(b"accept"))

    def is_repeated_in(self, scope: Scope) -> bool:
        """Our protocol gives a repeat the very same tuple. Middleware may have changed the rest."""
        return (
            scope["headers"] is self._fields
            and scope["path"] == self.path
            and scope.get("method") == self.method
        )


class HttpRequest:
    """Also a WebSocket's handshake."""

    caller = Caller("", is_admin=False)  # until it is admitted
    memory: Reservation  # once it is admitted, and until its reply has left
    requester: Requester
    closes_connection = False  # with its refusal

    # What the metrics and the access log say of it.
    label = "other"
    cell = ""
    is_audited = False
    problem: Problem | None = None
    status: int | None = None

    def __init__(self, scope: Scope, receive: Receive, head: RequestHead) -> None:
        state = scope["state"]
        self.service: Service = state["service"]
        self.connection: Connection | None = state.get(CONNECTION)  # other servers give none
        self.method = head.method
        self.path = head.path
        self.headers = head.headers
        self.sent = head.sent
        self.accepted = head.accepted
        self.arrival = perf_counter()
        self.scope = scope
        self._receive = receive

    def open_reservation(self) -> None:
        self.memory = Reservation(self.service.budget, self.caller.name)
        self.requester = Requester(self.caller, self.memory, self.accepted or self.sent or JSON)

    def body(self, limit: int) -> Awaitable[bytes]:
        if self.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Problem("unsupported_media_type", "the body must not be compressed")
        return self.raw_body(limit)

    async def raw_body(self, limit: int) -> bytes:
        """Refused as soon as it is known to be longer than `limit`, or to come at a bad time."""
        declared = int(self.headers.get(b"content-length", 0))
        if declared > limit:
            raise _too_long(limit)
        if declared > _QUICK_BYTES:
            self.memory.check(declared)
            self._check_queues(declared)

        # Filled in place, and `getvalue` copies nothing: no step here takes longer than a chunk.
        buffer: io.BytesIO | None = None
        size = 0
        while True:
            event = await self._receive()
            if event["type"] != "http.request":
                raise Problem("malformed_body", "the connection closed before the body's end")
            chunk: bytes = event.get("body", b"")
            size += len(chunk)
            if size > limit:
                raise _too_long(limit)
            if size > _QUICK_BYTES:
                self.memory.count_body(size)
            if not self.memory.try_add(len(chunk)):
                await self.memory.add(len(chunk))
            is_last = not event.get("more_body")
            if is_last and size > _QUICK_BYTES:
                self._check_queues(size)  # again, since others came while it was read
            if buffer is None:
                if is_last:
                    return chunk
                buffer = io.BytesIO(bytes(declared if declared >= _UNTOUCHED_BYTES else 0))
            buffer.write(chunk)
            if is_last:
                return buffer.getvalue()

    def _check_queues(self, size: int) -> None:
        """While a queue is full, parsing what will be refused would starve what was accepted."""
        is_binary = self.sent is MSGPACK or JSON_LENGTH in self.headers
        if size > LOOP_BODY_BYTES or not is_binary:
            self.service.offload.admit(self.caller.name)
            self.service.steps.admit(self.caller.name)

    async def read[Message: BaseModel](self, model: type[Message]) -> Message:
        """The body as a message. Without a Content-Type it is JSON."""
        body = await self.body(self.service.settings.max_body_bytes)
        if self.sent is None and body and self.headers.get(b"content-type"):
            named = self.headers[b"content-type"].decode("latin-1")
            raise Problem(
                "unsupported_media_type",
                f"Content-Type must be {JSON.media_type} or {MSGPACK.media_type}, "
                f"got {named!r:.80}",
            )
        return await self.parse(body, model)

    def parse[Message: BaseModel](self, body: bytes, model: type[Message]) -> Awaitable[Message]:
        max_nesting = self.service.settings.max_nesting
        encoding = self.sent or JSON
        return self.service.messages.parse(
            self.requester, encodings.parse, encoding, body, model, max_nesting
        )

    async def reply(self, message: Mapping[str, Any], status: int = 200) -> Reply:
        encoding = self.requester.encoding
        body = await self.service.messages.encode_in_pieces(self.requester, encoding, message)
        return self.reply_with(body, encoding.media_type, status)

    def reply_with(self, body: Body, media_type: str, status: int = 200) -> Reply:
        """From here on, the request holds no memory but its reply's."""
        reply = Reply(body, media_type, status)
        if self.method == "GET" and reply.size > max(self.memory.size, UNCOUNTED_BYTES):
            self.memory.add_now(reply.size - self.memory.size)  # a query's size is known only now
        self.memory.keep(reply.size)
        return reply

    def refuse(self, problem: Problem) -> Reply:
        self.problem = problem.detached()
        if self.path == "/v2" or self.path.startswith("/v2/"):  # which has its own form
            status = 400 if problem.status == 422 else problem.status
            reply = Reply(JSON.encode({"error": problem.detail}), JSON.media_type, status)
        else:
            reply = Reply(JSON.encode(problem.details()), PROBLEM_JSON, problem.status)
        reply.raw_headers += problem.headers()
        if self.closes_connection:
            reply.raw_headers.append((b"connection", b"close"))
        return reply


def _too_long(limit: int) -> Problem:
    return Problem("body_too_large", f"the body is longer than the limit of {limit} bytes")
