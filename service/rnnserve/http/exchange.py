"""One request and its reply: bodies, encodings and the limit on their size."""

from collections.abc import Awaitable, Mapping
from functools import lru_cache
from time import perf_counter
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from rnnserve.service import Service
from rnnserve.support.keys import Caller
from rnnserve.support.offload import COST_OF_VALUE, LOOP_BODY_BYTES
from rnnserve.support.problems import Problem
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding, Message

OCTET_STREAM = "application/octet-stream"
PROBLEM_JSON = "application/problem+json"
JSON_LENGTH = b"inference-header-content-length"  # on /v2, where bytes follow the JSON

_QUICK_BYTES = 2**14  # which take less time to parse than to refuse

_ENCODINGS = {JSON.media_type: JSON, MSGPACK.media_type: MSGPACK, "application/x-msgpack": MSGPACK}


@lru_cache(maxsize=64)
def _first_named(header: bytes | None) -> Encoding | None:
    """The first of our encodings in a Content-Type or Accept header."""
    for entry in (header or b"").decode("latin-1").lower().split(","):
        if encoding := _ENCODINGS.get(entry.partition(";")[0].strip()):
            return encoding
    return None


class Reply(Response):
    """A response whose headers cost next to nothing."""

    def __init__(self, body: bytes, media_type: str, status: int = 200) -> None:
        self.status_code, self.body, self.background = status, body, None
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"content-length", b"%d" % len(body)),
        ]


class Exchange:
    caller = Caller("", is_admin=False)  # until the gate has identified it
    cell, route = "", "other"  # its labels in the metrics
    problem: Problem | None = None

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.service: Service = scope["state"]["service"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.sent = _first_named(self.headers.get(b"content-type"))
        self.accepted = _first_named(self.headers.get(b"accept"))
        self.receive = receive
        self.arrival = perf_counter()

    async def body(self, limit: int) -> bytes:
        if self.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Problem("unsupported_media_type", "the body must not be compressed")
        return await self.raw_body(limit)

    async def raw_body(self, limit: int) -> bytes:
        """Refused as soon as it is known to be longer than `limit`, or to come at a bad time."""
        declared = int(self.headers.get(b"content-length", 0))
        if _QUICK_BYTES < declared <= limit:
            self._admit(declared)
        chunks, size = [], 0
        while declared <= limit and size <= limit:
            event = await self.receive()
            if event["type"] != "http.request":
                raise Problem("malformed_body", "the connection closed before the body's end")
            chunks.append(event.get("body", b""))
            size += len(chunks[-1])
            if size > LOOP_BODY_BYTES and not self.service.buffers.hold(self, size):
                detail = "too many large bodies are under way (max_buffered_bytes)"
                raise Problem("overloaded", detail)
            if size <= limit and not event.get("more_body"):
                if declared > _QUICK_BYTES:
                    self._admit(size)  # again, since others came while it was read
                if len(chunks) == 1:
                    return bytes(chunks[0])
                return await self.service.offload.run(size * COST_OF_VALUE // 4, b"".join, chunks)
        raise Problem("body_too_large", f"the body is longer than the limit of {limit} bytes")

    def _admit(self, size: int) -> None:
        """While a queue is full, parsing what will be refused would starve what was accepted."""
        is_binary = self.sent is MSGPACK or JSON_LENGTH in self.headers
        if size > LOOP_BODY_BYTES or not is_binary:
            self.service.offload.admit()
            self.service.steps.admit()

    async def read(self, model: type[Message]) -> Message:
        """The body as a message. Without a Content-Type it is JSON."""
        body = await self.body(self.service.settings.max_body_bytes)
        if self.sent is None and body and (named := self.headers.get(b"content-type")):
            raise Problem(
                "unsupported_media_type",
                f"Content-Type must be {JSON.media_type} or {MSGPACK.media_type}, "
                f"got {named.decode('latin-1')!r:.80}",
            )
        return await self.parse(body, model)

    def parse(self, body: bytes, model: type[Message]) -> Awaitable[Message]:
        offload, max_nesting = self.service.offload, self.service.settings.max_nesting
        return offload.parse(encodings.parse, self.sent or JSON, body, model, max_nesting)

    async def reply(self, message: Mapping[str, Any], status: int = 200) -> Reply:
        encoding = self.accepted or self.sent or JSON
        body = await self.service.offload.encode(encoding, message)
        return Reply(body, encoding.media_type, status)

    def refuse(self, problem: Problem, path: str) -> Reply:
        self.problem = problem.detached()
        if path == "/v2" or path.startswith("/v2/"):  # the Open Inference Protocol has its own form
            status = 400 if problem.status == 422 else problem.status
            reply = Reply(JSON.encode({"error": problem.detail}), JSON.media_type, status)
        else:
            reply = Reply(JSON.encode(problem.details()), PROBLEM_JSON, problem.status)
        if problem.is_temporary:
            reply.raw_headers.append((b"retry-after", b"1"))
        if problem.status == 401:
            reply.raw_headers.append((b"www-authenticate", b"Bearer"))
        return reply


async def _admitted(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


Admitted = Annotated[Exchange, Depends(_admitted)]
