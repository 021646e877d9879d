"""uvicorn's HTTP protocol, mended. Only this file and socket_protocol.py know uvicorn's insides.

Every override prevents a fault that its comment names, except `send_whole`, which is for speed.
Before allowing a new release of uvicorn, run the service's tests on it.
"""

import asyncio
from collections import deque
from enum import Enum, auto
from http import HTTPStatus
from itertools import chain
from typing import Any, cast

import msgspec
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from rnnserve.http.connections.connection import (
    CONNECTION,
    MIN_BYTES_PER_SECOND,
    UNCOUNTED_BYTES,
    Connection,
)
from rnnserve.http.connections.pool import ConnectionPool
from rnnserve.support.settings import Settings
from rnnserve.wire.encodings import JSON, PROBLEM_JSON
from rnnserve.wire.problems import Problem

Headers = list[tuple[bytes, bytes]]

MAX_PIPELINED = 1024  # requests on one connection that wait for their replies


def new_connection(settings: Settings, pool: ConnectionPool, **options: Any) -> Connection:
    """uvicorn calls this, with its own `options`, for each connection that it accepts."""
    protocol = HttpProtocol(settings.max_head_bytes, **options)
    return Connection(protocol, pool, settings.client_timeout)


class _Reading(Enum):
    """Where the parser is."""

    NOTHING_YET = auto()
    HEAD = auto()
    BODY = auto()
    BETWEEN_REQUESTS = auto()


_NOTHING_YET, _HEAD, _BODY, _BETWEEN_REQUESTS = _Reading  # a member is slow to look up


class HttpProtocol(HttpToolsProtocol):
    """Adds limits on heads and slow clients, and keeps the body of an offer to upgrade.

    A `Problem` that is raised in one of the parser's callbacks stops the parser.
    """

    def __init__(self, max_head_bytes: int, **options: Any) -> None:
        super().__init__(**options)
        self._application: ASGIApp = self.app
        self.app = self._serve
        self._max_head_bytes = max_head_bytes
        self._head_bytes = 0
        self._is_head_short = False  # for certain, without measuring it
        self._reading = _NOTHING_YET
        self._unanswered: deque[RequestResponseCycle] = deque()  # the one being served first
        self._handlers = 0  # that are running
        self._refusal: Problem | None = None  # of the last request, after which nothing is read
        self._looks_without_progress = 1  # a whole period will have passed at the first look

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = cast(Connection, transport)
        self.app_state = self.app_state | {CONNECTION: transport}

    def connection_lost(self, exc: Exception | None) -> None:
        if self._handlers and not self._is_serving_unfinished_request():
            self.resume_writing()  # `_serve` does the rest: uvicorn would drop a whole body now
        else:
            self._let_go(exc)

    def _let_go(self, exc: Exception | None = None) -> None:
        super().connection_lost(exc)
        # These refer back to it, and would keep it until a full collection.
        self.app = self._application
        self._unanswered.clear()
        self.pipeline.clear()

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        size = len(data)
        self._head_bytes += size  # until a head's end, or a part of a body, shows otherwise
        self._is_head_short = self._reading is not _HEAD and size < self._max_head_bytes // 2
        while data:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._answer_upgrade(rest=data[upgrade.args[0] :])
            except HttpParserError as error:
                cause = error.__context__ or error
                if not isinstance(cause, Problem):
                    cause = Problem("malformed_body", f"invalid HTTP: {cause}")
                self._refuse(cause.detached())
                return
        if self._head_bytes > self._max_head_bytes:  # a head or a trailer that does not end
            self._refuse(self._head_too_large())

    def on_message_begin(self) -> None:
        self._reading = _HEAD
        self._looks_without_progress = 0
        HttpToolsProtocol.on_message_begin(self)  # `super()` is slow enough to matter here

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self._is_head_short:
            self._check_size_of_fields()
        if self.parser.should_upgrade():
            return  # the parser stops, and `_answer_upgrade` goes on
        if len(self._unanswered) >= MAX_PIPELINED:
            raise Problem("overloaded", f"more than {MAX_PIPELINED} requests are pipelined")
        self.scope["headers"] = self.headers.copy()  # or trailers would pass for headers
        HttpToolsProtocol.on_headers_complete(self)
        self._reading = _BODY
        self._unanswered.append(self.cycle)
        if len(self._unanswered) > 1:  # uvicorn would read on after every reply, without a bound
            self._connection.set_backlogged(True)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_chunk_complete(self) -> None:
        has_trailers = len(self.headers) > len(cast(list[Any], self.scope["headers"]))
        if has_trailers:
            self._head_bytes = 0
            self._check_size_of_fields()
            if not self.parser.should_keep_alive():  # the parser would ignore later requests
                self.shutdown()

    def on_message_complete(self) -> None:
        if self._reading is _BODY:
            self._reading = _BETWEEN_REQUESTS
            HttpToolsProtocol.on_message_complete(self)

    def _check_size_of_fields(self) -> None:
        texts = sum(map(len, chain.from_iterable(self.headers)))
        punctuation = len(b": \r\n") * len(self.headers)
        if len(self.url) + texts + punctuation > self._max_head_bytes:
            raise self._head_too_large()

    def _head_too_large(self) -> Problem:
        detail = f"the headers exceed {self._max_head_bytes} bytes (max_head_bytes)"
        return Problem("head_too_large", detail)

    def _answer_upgrade(self, rest: bytes) -> bytes:
        """Returns what is still to be parsed as HTTP."""
        offers = [value.lower() for name, value in self.headers if name == b"upgrade"]
        if not offers:
            self._refuse(Problem("method_not_allowed", "nothing answers CONNECT"))
        elif b"websocket" not in offers:
            return self._start_again_without_upgrade() + rest
        elif not self.url.isascii():  # uvicorn would fail, and log it
            self._refuse(Problem("malformed_body", "invalid HTTP: the target is not ASCII"))
        elif self._unanswered:  # their replies would arrive as frames
            self._refuse(Problem("malformed_body", "a handshake must wait for earlier replies"))
        else:
            self.scope["method"] = self.parser.get_method().decode()
            self.handle_websocket_upgrade()
            self.app = self._application
            del self.parser  # which refers back to it, and would keep it until a collection
        return b""

    def _start_again_without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer h2c, at which the parser skips their bodies."""
        version = self.parser.get_http_version().encode()
        first_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        headers = [(name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has
        return _head(first_line, headers)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The application, as uvicorn sees it."""
        cycle = self._unanswered[0]
        self._handlers += 1
        try:
            is_refused = self._refusal is not None and self._is_serving_unfinished_request()
            if not is_refused:
                await self._application(scope, receive, ReplySender(self, cycle, send))
        finally:
            self._handlers -= 1
            if self._connection.is_closing():
                cycle.disconnected = True  # or uvicorn would log that there was no reply
            if self._connection.is_lost:
                self._let_go()

    def send_whole(
        self, cycle: RequestResponseCycle, status: int, headers: Headers, body: bytes
    ) -> bool:
        """Write a small success at once, which makes a step about a fifth faster.

        It skips a second write, the checks of our own headers and a timer for each request.
        """
        if (
            len(self._unanswered) > 1
            or status != 200
            or cycle.scope["method"] == "HEAD"
            or not cycle.keep_alive
            or self.flow.write_paused
            or self.flow.read_paused
            or len(body) > UNCOUNTED_BYTES
        ):
            return False
        head = _head(b"HTTP/1.1 200 OK", cycle.default_headers + headers)
        if b"\ncontent-length: " not in head:
            return False
        self._connection.write(head + body)
        cycle.response_started = True
        cycle.response_complete = True
        self._on_answered()
        return True

    def on_response_complete(self) -> None:
        self._on_answered()
        super().on_response_complete()

    def _on_answered(self) -> None:
        if self._connection.is_lost:
            return
        self._unanswered.popleft()
        self._looks_without_progress = 0
        if self._refusal is not None:
            self._refuse(self._refusal)
        elif len(self._unanswered) == 1:
            self._connection.set_backlogged(False)

    def _is_serving_unfinished_request(self) -> bool:
        return self._reading is _BODY and len(self._unanswered) == 1

    def _refuse(self, problem: Problem) -> None:
        """Refuse the request that is being read, once those before it have had their replies."""
        self._refusal = problem
        if not self._unanswered or self._is_serving_unfinished_request():
            self.turn_away(problem)
            self._connection.close()

    def turn_away(self, problem: Problem) -> None:
        if self._reading is _BODY:
            awaits_reply = len(self._unanswered) == 1 and not self.cycle.response_started
        else:
            awaits_reply = self._reading is _HEAD and not self._unanswered
        if awaits_reply:
            body = JSON.encode(problem.details())
            first_line = f"HTTP/1.1 {problem.status} {HTTPStatus(problem.status).phrase}"
            headers = [
                (b"content-type", PROBLEM_JSON.encode()),
                (b"content-length", b"%d" % len(body)),
                (b"connection", b"close"),
                *problem.headers(),
            ]
            self._connection.write(_head(first_line.encode(), headers) + body)

    def check_client(self, received: int, is_sending: bool) -> None:
        """uvicorn would wait for ever for a head or a body."""
        period = self._connection.timeout
        if self._reading is _BODY:
            is_ours = len(self._unanswered) > 1 or self.cycle.waiting_for_100_continue
            is_excused = is_ours or received >= MIN_BYTES_PER_SECOND * period
        else:
            is_excused = bool(self._unanswered)
        if is_excused or is_sending or not self._connection.is_reading():
            self._looks_without_progress = 0
            return
        whole_periods = self._looks_without_progress
        self._looks_without_progress += 1
        if self._reading is _BETWEEN_REQUESTS:
            if whole_periods * period >= self.config.timeout_keep_alive:
                self._connection.close()
        elif whole_periods:
            self._refuse(Problem("request_timeout", "the request came too slowly (client_timeout)"))

    def timeout_keep_alive_handler(self) -> None:
        """`check_client` closes idle connections, and `data_received` stops no timer."""


class ReplySender(msgspec.Struct):
    """ASGI's `send` for one request. It holds a reply's head back, to write it with the body."""

    protocol: HttpProtocol
    cycle: RequestResponseCycle
    send: Send
    start: Message | None = None

    def send_whole(self, status: int, headers: Headers, body: bytes) -> bool:
        return self.protocol.send_whole(self.cycle, status, headers, body)

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.start = message
            return
        start = self.start
        if start is not None:
            self.start = None
            body = message.get("body", b"")
            is_whole = not message.get("more_body")
            if is_whole and self.send_whole(start["status"], start["headers"], body):
                return
            await self.send(start)
        await self.send(message)


def _head(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])
