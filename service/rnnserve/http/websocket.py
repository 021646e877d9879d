"""Steps over a WebSocket: text frames are JSON and binary ones MessagePack."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, cast

import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from rnnserve.http.connections.connection import RESTART, UNCOUNTED_BYTES, Connection
from rnnserve.http.connections.socket_protocol import WebSocketProtocol, shortcut_of
from rnnserve.http.request import HttpRequest
from rnnserve.http.sockets.handshake import CLOSED, accept
from rnnserve.service import Service
from rnnserve.streams.pending import PendingStep
from rnnserve.support.failures import as_problem
from rnnserve.support.keys import Caller
from rnnserve.support.resources.budget import Reservation
from rnnserve.support.resources.messages import TINY_BYTES
from rnnserve.support.resources.requester import Requester
from rnnserve.wire import encodings
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import SocketClose, SocketOpen, SocketStep, StepMany

# Past either, the connection is not read until replies have left.
MAX_UNANSWERED = 1024
MAX_UNANSWERED_BYTES = 2**24  # of the messages and of their replies' tensors

# Messages that have arrived are read without a pause. So a socket with this many unanswered gives
# way to the others each time that it has taken as many again.
_BURST = 32

_ID_TYPES = int | str | None


async def open_socket(request: HttpRequest, name: str) -> ASGIApp:
    await request.service.catalogue.record(name)
    return StepSocket(request.service, name, request.caller, request.connection)


def _parse(
    encoding: Encoding, body: bytes, max_nesting: int
) -> tuple[Any, SocketStep | StepMany | SocketOpen | SocketClose | Problem]:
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
        if "x" not in fields:
            if "open" in fields:
                return id, encodings.validate(SocketOpen, fields, max_nesting)
            if "close" in fields:
                return id, encodings.validate(SocketClose, fields, max_nesting)
        return id, encodings.validate(SocketStep, fields, max_nesting)
    except Problem as problem:
        return id, problem.detached()


class _Message(msgspec.Struct, eq=False):
    requester: Requester
    arrival: float
    size: int  # the bytes that it and its reply may hold
    id: Any = None
    step: PendingStep | None = None
    reply: dict[str, Any] | None = None  # of an open or a close
    problem: Problem | None = None

    def steps(self, stream: str) -> bool:
        return self.step is not None and stream in self.step.ids


class StepSocket:
    """One task reads messages and queues their steps. Another answers them as they are settled.

    While nothing has to wait, tiny steps go around the first, by the protocol's shortcut.
    """

    def __init__(
        self, service: Service, cell: str, caller: Caller, connection: Connection | None = None
    ) -> None:
        self._service = service
        self._cell = cell
        self._caller = caller
        self._connection = connection
        self._max_nesting = service.settings.max_nesting
        self._loop = asyncio.get_running_loop()
        self._shortcut: WebSocketProtocol | None = None
        self._is_reader_idle = False  # so that it holds no message which a later one could overtake
        self._burst = 0  # messages that were taken since it last gave way
        self._unanswered: set[_Message] = set()
        self._unanswered_bytes = 0
        self._settled: deque[_Message] = deque()
        # What each task waits for, while it does. An asyncio.Event costs several times as much.
        self._next_settled: asyncio.Future[None] | None = None
        self._next_answered: asyncio.Future[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await accept(scope, receive, send)
        self._shortcut = shortcut_of(scope)
        if self._connection:
            self._connection.count_incoming(Reservation(self._service.budget, self._caller.name))
        writer = asyncio.create_task(self._write(send))
        try:
            if await self._read(receive) != RESTART:
                return
            while self._unanswered:
                await self._wait_for_an_answer()
        except asyncio.CancelledError:
            pass  # the client has hung up, or shutdown_timeout is over
        finally:
            writer.cancel()
            self._drop_unanswered()
        with suppress(*CLOSED):
            await send({"type": "websocket.close", "code": RESTART})

    async def _read(self, receive: Receive) -> int | None:
        """Returns the code with which the socket closed."""
        if self._shortcut:
            self._shortcut.divert(self._offer, TINY_BYTES)
        try:
            while True:
                self._is_reader_idle = True
                event = await receive()
                self._is_reader_idle = False
                if event["type"] != "websocket.receive":
                    return event.get("code")
                if event.get("text") is None:
                    await self._take(MSGPACK, event.pop("bytes"))
                else:
                    await self._take(JSON, event.pop("text").encode())
                if self._must_give_way():
                    self._burst = 0
                    await self._service.offload.between_polls(self._caller.name, lambda: None)
                while self._is_full():
                    await self._wait_for_an_answer()
        finally:
            if self._shortcut:
                self._shortcut.drop_diverted()

    def _must_give_way(self) -> bool:
        return self._burst >= _BURST and len(self._unanswered) >= _BURST

    def _is_full(self) -> bool:
        return (
            len(self._unanswered) >= MAX_UNANSWERED
            or self._unanswered_bytes >= MAX_UNANSWERED_BYTES
        )

    def _offer(self, body: bytes) -> bool:
        """Takes a tiny step at once, if nothing has to wait. The reader gets all else."""
        if not self._is_reader_idle or self._must_give_way() or self._is_full():
            return False
        id, request = _parse(MSGPACK, body, self._max_nesting)
        if type(request) is not SocketStep and type(request) is not StepMany:
            return False
        message = self._new_message(MSGPACK, body)
        message.id = id
        try:
            step = self._service.steps.submit_small(self._cell, request, message.requester)
        except Exception as error:
            self._refuse(message, error)
        else:
            self._watch(message, step)
        return True

    async def _take(self, encoding: Encoding, body: bytes) -> None:
        """Queue a message before the next is read, so that a stream's steps keep their order."""
        service = self._service
        message = self._new_message(encoding, body)
        requester = message.requester
        try:
            message.id, request = await service.messages.parse(
                requester, _parse, encoding, body, self._max_nesting
            )
            if type(request) is SocketStep:  # pydantic makes `isinstance` slow
                step = await service.steps.submit(self._cell, request.stream, request, requester)
            elif type(request) is StepMany:
                step = await service.steps.submit_many(self._cell, request, requester)
            elif isinstance(request, SocketOpen | SocketClose):
                message.reply = await self._open_or_close(request)
                self._on_settled(message)
                return
            else:
                raise cast(Problem, request).detached()
        except Exception as error:
            self._refuse(message, error)
        else:
            self._watch(message, step)

    def _new_message(self, encoding: Encoding, body: bytes) -> _Message:
        size = len(body)
        if self._connection:
            self._connection.take_incoming(size)
        memory = Reservation(self._service.budget, self._caller.name)
        memory.keep(size)  # it has arrived, so it cannot be refused for its own size
        message = _Message(Requester(self._caller, memory, encoding), perf_counter(), size)
        self._unanswered.add(message)
        self._unanswered_bytes += size
        self._burst += 1
        return message

    def _watch(self, message: _Message, step: PendingStep) -> None:
        steps = self._service.steps
        message.step = step
        # Counted ahead: once replies pile up, the steps of many more have been taken.
        reply_bytes = steps.likely_reply_bytes(step)
        if reply_bytes is None:
            reply_bytes = MAX_UNANSWERED_BYTES
        message.size += reply_bytes
        self._unanswered_bytes += reply_bytes
        steps.watch(step, partial(self._on_settled, message))

    def _refuse(self, message: _Message, error: Exception) -> None:
        message.problem = as_problem(error).detached()
        self._on_settled(message)

    async def _open_or_close(self, request: SocketOpen | SocketClose) -> dict[str, Any]:
        streams = self._service.streams
        if isinstance(request, SocketOpen):
            info, _ = await streams.open(self._cell, request.open, request, self._caller)
            fields: dict[str, Any] = dict(info)
            return {"stream": fields.pop("id"), **fields}  # `id` is the message's
        while any(message.steps(request.close) for message in self._unanswered):
            await self._wait_for_an_answer()
        await streams.close(self._cell, request.close, self._caller, request.epoch)
        return {"stream": request.close}

    def _on_settled(self, message: _Message) -> None:
        self._settled.append(message)
        _wake(self._next_settled)

    def _wait_for_an_answer(self) -> asyncio.Future[None]:
        self._next_answered = self._loop.create_future()
        return self._next_answered

    async def _write(self, send: Send) -> None:
        while True:
            if not self._settled:
                self._next_settled = self._loop.create_future()
                await self._next_settled
            await self._answer(send, self._settled.popleft())
            _wake(self._next_answered)

    async def _answer(self, send: Send, message: _Message) -> None:
        service = self._service
        encoding = message.requester.encoding
        memory = message.requester.memory
        try:
            if message.step is not None:
                reply = await service.steps.reply(message.step)
            elif message.reply is not None:
                reply = message.reply
            else:
                raise cast(Problem, message.problem).detached()
            body = await service.messages.encode(
                message.requester, encoding, {"id": message.id, **reply}
            )
            status = 200
        except Exception as error:
            problem = as_problem(error).detached()
            body = encoding.encode({"id": message.id, "error": problem.details()})
            status = problem.status
        message.step = None
        service.metrics.request(self._cell, "socket_step", status, perf_counter() - message.arrival)

        is_large = len(body) > UNCOUNTED_BYTES
        if is_large:
            memory.keep(2 * len(body))  # with the frame that is made of it
        try:
            if encoding is JSON:
                await send({"type": "websocket.send", "text": body.decode()})
            elif not (self._shortcut and self._shortcut.try_send_binary(body)):
                await send({"type": "websocket.send", "bytes": body})
        except CLOSED:
            pass
        if is_large and self._connection:
            await self._connection.drain()
        memory.release()
        self._unanswered.remove(message)
        self._unanswered_bytes -= message.size

    def _drop_unanswered(self) -> None:
        for message in self._unanswered:
            if message.step is not None:
                self._service.steps.abandon(message.step)
            message.requester.memory.release()
        self._unanswered.clear()
        self._settled.clear()


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
