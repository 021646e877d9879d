"""Steps over a WebSocket: text frames are JSON and binary ones MessagePack."""

import asyncio
from contextlib import suppress
from time import perf_counter
from typing import Any

from starlette.types import Receive, Scope, Send

from rnnserve import logs
from rnnserve.failures import as_problem
from rnnserve.http.journal import REQUEST_ID
from rnnserve.keys import Caller
from rnnserve.problems import Problem
from rnnserve.service import Service
from rnnserve.streams.steps import Ticket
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


class StepSocket:
    def __init__(self, service: Service, cell: str, caller: Caller) -> None:
        self._steps, self._offload, self._cell = service.steps, service.offload, cell
        self._metrics, self._caller = service.metrics, caller
        self._catalogue, self._max_nesting = service.catalogue, service.settings.max_nesting
        self._answers: dict[asyncio.Task[None], int] = {}  # with the bytes that each may hold
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "websocket.accept", "headers": [(REQUEST_ID, logs.request_id.get())]})
        loop = asyncio.get_running_loop()
        while (event := await receive())["type"] == "websocket.receive":
            text = event.get("text")
            encoding, body = (MSGPACK, event["bytes"]) if text is None else (JSON, text.encode())
            arrival = perf_counter()
            id, ticket = await self._take(encoding, body)
            answer = loop.create_task(self._answer(send, encoding, arrival, id, ticket))
            self._answers[answer] = size = len(body) + self._reply_bytes(ticket)
            self._held += size
            answer.add_done_callback(self._forget)
            while len(self._answers) >= MAX_UNANSWERED or self._held >= MAX_UNANSWERED_BYTES:
                await asyncio.wait(self._answers, return_when=asyncio.FIRST_COMPLETED)
        if self._answers:
            await asyncio.wait(self._answers)
        if event.get("code") == RESTART:
            with suppress(OSError, RuntimeError):
                await send({"type": "websocket.close", "code": RESTART})

    def _reply_bytes(self, ticket: Ticket | Problem) -> int:
        """Counted ahead: once replies pile up, the steps of many more have been taken."""
        if isinstance(ticket, Problem):
            return 0
        if (model := self._catalogue.likely_model(self._cell)) is None:
            return MAX_UNANSWERED_BYTES  # unknown, until this step has loaded one
        form = ticket.rows[0].form
        return form.streams * (form.steps * model.output_frame.itemsize + _ERROR_BYTES)

    def _forget(self, answer: asyncio.Task[None]) -> None:
        self._held -= self._answers.pop(answer)

    async def _take(self, encoding: Encoding, body: bytes) -> tuple[Any, Ticket | Problem]:
        """Queue a message before the next is read, so that a stream's steps keep their order."""
        id = None
        try:
            id, request = await self._offload.parse(_parse, encoding, body, self._max_nesting)
            if type(request) is SocketStep:
                return id, await self._steps.submit(
                    self._cell, request.stream, request, self._caller
                )
            if type(request) is StepMany:
                return id, await self._steps.submit_many(self._cell, request, self._caller)
            assert isinstance(request, Problem)
            return id, request
        except Exception as error:
            return id, as_problem(error)

    async def _answer(
        self, send: Send, encoding: Encoding, arrival: float, id: Any, ticket: Ticket | Problem
    ) -> None:
        status = 200
        try:
            if isinstance(ticket, Problem):
                raise ticket.detached()
            reply = await self._steps.reply(ticket)
            body = await self._offload.encode(encoding, {"id": id, **reply})
        except Exception as error:
            details = as_problem(error).details()
            body, status = encoding.encode({"id": id, "error": details}), details["status"]
        self._metrics.request(self._cell, "socket_step", status, perf_counter() - arrival)
        # The client has gone, or the server has closed the socket on its way down.
        with suppress(OSError, RuntimeError):
            if encoding is JSON:
                await send({"type": "websocket.send", "text": body.decode()})
            else:
                await send({"type": "websocket.send", "bytes": body})
