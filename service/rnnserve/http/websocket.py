"""Steps over a WebSocket: text frames are JSON and binary ones MessagePack."""

import asyncio
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from rnnserve import logs
from rnnserve.failures import as_problem
from rnnserve.http.journal import REQUEST_ID
from rnnserve.keys import Caller
from rnnserve.problems import Problem
from rnnserve.service import Service
from rnnserve.streams.tickets import Ticket
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding
from rnnserve.wire.requests import SocketStep, StepMany

# Past either, the connection is not read until replies have left.
MAX_UNANSWERED = 1024
MAX_UNANSWERED_BYTES = 2**24  # of the messages and of their replies' tensors
_ERROR_BYTES = 256  # what a stream's refusal may take in a reply
RESTART = 1012  # the code with which a server that is stopping closes


def _parse(
    encoding: Encoding, body: bytes, max_nesting: int
) -> tuple[Any, SocketStep | StepMany | Problem]:
    """A message's id, as far as it can be read, and its request or what is wrong with it."""
    id = None
    try:
        fields = encoding.decode(body)
        if type(fields) is not dict:
            raise Problem("invalid_request", "a message must be a map")
        if not isinstance(fields.get("id"), int | str | None):
            raise Problem("invalid_request", "id must be an integer or a text")
        id = fields.pop("id", None)
        if "streams" in fields:
            return id, encodings.validate(StepMany, fields, max_nesting)
        return id, encodings.validate(SocketStep, fields, max_nesting)
    except Problem as problem:
        return id, problem.detached()


class _Message(msgspec.Struct):
    encoding: Encoding
    arrival: float
    size: int  # the bytes that it and its reply may hold
    id: Any
    ticket: Ticket | Problem


class StepSocket:
    """One task reads and queues steps, and another answers each once it is settled."""

    def __init__(self, service: Service, cell: str, caller: Caller) -> None:
        self._steps, self._offload, self._cell = service.steps, service.offload, cell
        self._metrics, self._caller = service.metrics, caller
        self._catalogue, self._max_nesting = service.catalogue, service.settings.max_nesting
        self._settled: asyncio.Queue[_Message] = asyncio.Queue()
        self._unanswered = self._held = 0
        self._answered = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "websocket.accept", "headers": [(REQUEST_ID, logs.request_id.get())]})
        writer = asyncio.create_task(self._write(send))
        try:
            while (event := await receive())["type"] == "websocket.receive":
                if (text := event.get("text")) is None:
                    await self._take(MSGPACK, event["bytes"])
                else:
                    await self._take(JSON, text.encode())
                while self._unanswered >= MAX_UNANSWERED or self._held >= MAX_UNANSWERED_BYTES:
                    await self._next_answer()
            while self._unanswered:
                await self._next_answer()
        finally:
            writer.cancel()
        if event.get("code") == RESTART:
            with suppress(OSError, RuntimeError):
                await send({"type": "websocket.close", "code": RESTART})

    async def _next_answer(self) -> None:
        self._answered.clear()
        await self._answered.wait()

    async def _take(self, encoding: Encoding, body: bytes) -> None:
        """Queue a message before the next is read, so that a stream's steps keep their order."""
        arrival, id = perf_counter(), None
        try:
            id, request = await self._offload.parse(_parse, encoding, body, self._max_nesting)
            if isinstance(request, Problem):
                raise request.detached()
            if isinstance(request, SocketStep):
                ticket = await self._steps.submit(self._cell, request.stream, request, self._caller)
            else:
                ticket = await self._steps.submit_many(self._cell, request, self._caller)
        except Exception as error:
            message = _Message(encoding, arrival, len(body), id, as_problem(error).detached())
            self._settled.put_nowait(message)
        else:
            message = _Message(encoding, arrival, len(body) + self._reply_bytes(ticket), id, ticket)
            self._steps.watch(ticket, partial(self._settled.put_nowait, message))
        self._unanswered += 1
        self._held += message.size

    def _reply_bytes(self, ticket: Ticket) -> int:
        """Counted ahead: once replies pile up, the steps of many more have been taken."""
        if (model := self._catalogue.likely_model(self._cell)) is None:
            return MAX_UNANSWERED_BYTES  # unknown, until this step has loaded one
        return len(ticket.ids) * (len(ticket.x) * model.output_frame.itemsize + _ERROR_BYTES)

    async def _write(self, send: Send) -> None:
        while True:
            await self._answer(send, await self._settled.get())

    async def _answer(self, send: Send, message: _Message) -> None:
        encoding, id, status = message.encoding, message.id, 200
        try:
            if isinstance(message.ticket, Problem):
                raise message.ticket.detached()
            reply = await self._steps.reply(message.ticket)
            body = await self._offload.encode(encoding, {"id": id, **reply})
        except Exception as error:
            details = as_problem(error).details()
            body, status = encoding.encode({"id": id, "error": details}), details["status"]
        self._metrics.request(self._cell, "socket_step", status, perf_counter() - message.arrival)
        try:
            if encoding is JSON:
                await send({"type": "websocket.send", "text": body.decode()})
            else:
                await send({"type": "websocket.send", "bytes": body})
        except (OSError, RuntimeError):
            pass  # the client has gone, or the server has closed the socket on its way down
        self._unanswered -= 1
        self._held -= message.size
        self._answered.set()
