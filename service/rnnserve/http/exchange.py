"""One request and its reply: bodies, encodings and the limit on their size."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.responses import Response
from starlette.types import Receive, Scope

from rnnserve.offload import COST_OF_VALUE
from rnnserve.problems import Problem
from rnnserve.service import Service
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding, Message

OCTET_STREAM = "application/octet-stream"
PROBLEM_JSON = "application/problem+json"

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


def refusal(problem: Problem, path: str) -> Reply:
    if path == "/v2" or path.startswith("/v2/"):  # the Open Inference Protocol has its own form
        status = 400 if problem.status == 422 else problem.status
        reply = Reply(JSON.encode({"error": problem.detail}), JSON.media_type, status)
    else:
        reply = Reply(JSON.encode(problem.details()), PROBLEM_JSON, problem.status)
    if problem.is_temporary:
        reply.headers["retry-after"] = "1"
    if problem.status == 401:
        reply.headers["www-authenticate"] = "Bearer"
    return reply


class Exchange:
    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.service: Service = scope["state"]["service"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.sent = _first_named(self.headers.get(b"content-type"))
        self.accepted = _first_named(self.headers.get(b"accept"))
        self.receive = receive
        self.caller = ""  # the name of the key that it came with

    async def body(self, limit: int) -> bytes:
        if self.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Problem("unsupported_media_type", "the body must not be compressed")
        return await self.raw_body(limit)

    async def raw_body(self, limit: int) -> bytes:
        """Refused as soon as it is known to be longer than `limit`."""
        declared = int(self.headers.get(b"content-length", 0))
        chunks, size = [], 0
        while declared <= limit and size <= limit:
            event = await self.receive()
            if event["type"] != "http.request":
                raise Problem("malformed_body", "the connection closed before the body's end")
            chunks.append(event.get("body", b""))
            size += len(chunks[-1])
            if size <= limit and not event.get("more_body"):
                if len(chunks) == 1:
                    return bytes(chunks[0])
                return await self.service.offload.run(size * COST_OF_VALUE // 4, b"".join, chunks)
        raise Problem("body_too_large", f"the body is longer than the limit of {limit} bytes")

    async def read(self, model: type[Message]) -> Message:
        """The body as a message. Without a Content-Type it is JSON."""
        body = await self.body(self.service.settings.max_body_bytes)
        encoding = self.sent
        if encoding is None and body and (named := self.headers.get(b"content-type")):
            raise Problem(
                "unsupported_media_type",
                f"Content-Type must be {JSON.media_type} or {MSGPACK.media_type}, "
                f"got {named.decode('latin-1')!r:.80}",
            )
        return await self.service.offload.parse(encodings.parse, encoding or JSON, body, model)

    async def reply(self, message: Mapping[str, Any], status: int = 200) -> Reply:
        encoding = self.accepted or self.sent or JSON
        body = await self.service.offload.encode(encoding, message)
        return Reply(body, encoding.media_type, status)


async def _admitted(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


Admitted = Annotated[Exchange, Depends(_admitted)]
