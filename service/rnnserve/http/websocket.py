"""Steps over a WebSocket: text frames are JSON and binary ones MessagePack."""

import asyncio
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, cast

import msgspec
from starlette.types import Receive, Scope, Send

from rnnserve.http.eager import EagerTasks
from rnnserve.http.journal import REQUEST_ID
from rnnserve.http.protocol import LISTENERS
from rnnserve.service import Service
from rnnserve.streams.tickets import Ticket
from rnnserve.support import logs
from rnnserve.support.failures import as_problem
from rnnserve.support.keys import Caller
from rnnserve.support.problems import Problem
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding
from rnnserve.wire.requests import SocketStep, StepMany

# Past either, the connection is not read until replies have left.
MAX_UNANSWERED = 1024
MAX_UNANSWERED_BYTES = 2**24  # of the messages and of their replies' tensors
_ID_TYPES = int | str | None
_ERROR_BYTES = 256  # what a stream's refusal may take in a reply
_SMALL_BYTES = 2**14  # of a message, for which `Offload` never waits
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
        if not isinstance(fields.get("id"), _ID_TYPES):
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
    """Its task reads and queues steps. Each is answered by whoever settles it."""

    def __init__(self, service: Service, cell: str, caller: Caller) -> None:
        self._steps, self._offload, self._cell = service.steps, service.offload, cell
        self._metrics, self._caller = service.metrics, caller
        self._catalogue, self._max_nesting = service.catalogue, service.settings.max_nesting
        self._eager = EagerTasks()
        self._unanswered = self._held = 0
        self._answered = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "websocket.accept", "headers": [(REQUEST_ID, logs.request_id.get())]})
        listeners = scope["state"].get(LISTENERS, [])
        while True:
            await self._room()
            listeners.append(partial(self._take_at_once, send))
            try:
                event = await receive()
            finally:
                listeners.clear()
            if event["type"] != "websocket.receive":
                break
            await self._room()  # what was taken at once may have filled it meanwhile
            if (text := event.get("text")) is None:
                await self._take(send, MSGPACK, event["bytes"])
            else:
                await self._take(send, JSON, text.encode())
        while self._unanswered:
            await self._next_answer()
        if event.get("code") == RESTART:
            with suppress(OSError, RuntimeError):
                await send({"type": "websocket.close", "code": RESTART})

    async def _next_answer(self) -> None:
        self._answered.clear()
        await self._answered.wait()

    async def _room(self) -> None:
        while self._is_full():
            await self._next_answer()

    def _is_full(self) -> bool:
        return self._unanswered >= MAX_UNANSWERED or self._held >= MAX_UNANSWERED_BYTES

    def _take_at_once(self, send: Send, body: bytes) -> bool:
        """A small message is queued without a wait, so it need not wake the task."""
        if len(body) > _SMALL_BYTES or self._is_full():
            return False
        self._eager.start(self._take(send, MSGPACK, body))
        return True

    async def _take(self, send: Send, encoding: Encoding, body: bytes) -> None:
        """Queue a message before the next is read, so that a stream's steps keep their order."""
        arrival, id, size = perf_counter(), None, len(body)
        ticket: Ticket | Problem
        try:
            id, request = await self._offload.parse(_parse, encoding, body, self._max_nesting)
            if type(request) is SocketStep:  # pydantic makes `isinstance` slow
                ticket = await self._steps.submit(self._cell, request.stream, request, self._caller)
            elif type(request) is StepMany:
                ticket = await self._steps.submit_many(self._cell, request, self._caller)
            else:
                raise cast(Problem, request).detached()
            size += self._reply_bytes(ticket)
        except Exception as error:
            ticket = as_problem(error).detached()
        self._unanswered += 1
        self._held += size
        answer = partial(self._start_answer, send, _Message(encoding, arrival, size, id, ticket))
        if isinstance(ticket, Problem):
            answer()
        else:
            self._steps.watch(ticket, answer)

    def _reply_bytes(self, ticket: Ticket) -> int:
        """Counted ahead: once replies pile up, the steps of many more have been taken."""
        if (model := self._catalogue.likely_model(self._cell)) is None:
            return MAX_UNANSWERED_BYTES  # unknown, until this step has loaded one
        return len(ticket.ids) * (len(ticket.x) * model.output_frame.itemsize + _ERROR_BYTES)

    def _start_answer(self, send: Send, message: _Message) -> None:
        self._eager.start(self._answer(send, message))

    async def _answer(self, send: Send, message: _Message) -> None:
        encoding, id, status = message.encoding, message.id, 200
        try:
            if isinstance(message.ticket, Problem):
                await asyncio.sleep(0)  # or a flood of bad messages would never fill the queue
                raise message.ticket.detached()
            if message.ticket.errors:
                await asyncio.sleep(0)  # its reply may ask the store, which takes a task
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
