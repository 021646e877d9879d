"""HTTP/1.1 on one connection, from httptools' parser to an ASGI application.

uvicorn takes it in place of its own protocol, which has no limits on heads or slow clients, loses
the body of a request that offers `Upgrade: h2c`, and takes much longer over a small request.
"""

import asyncio
from collections import deque
from enum import Enum, auto
from itertools import chain
from typing import Any
from urllib.parse import unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url
from starlette.types import Scope
from uvicorn import Config
from uvicorn.server import ServerState

from rnnserve.http.connections.connection import CONNECTION, MIN_BYTES_PER_SECOND, Connection
from rnnserve.http.connections.exchange import CLOSE, Exchange, Headers, head_of, reply_head
from rnnserve.http.connections.known_head import KnownHead
from rnnserve.http.connections.pool import ConnectionPool
from rnnserve.http.connections.socket_protocol import WebSocketProtocol
from rnnserve.support.failures import as_problem
from rnnserve.support.settings import Settings
from rnnserve.wire.encodings import JSON, PROBLEM_JSON
from rnnserve.wire.problems import Problem

MAX_PIPELINED = 1024  # requests on one connection that wait for their replies


def new_connection(
    settings: Settings,
    pool: ConnectionPool,
    config: Config,
    server_state: ServerState,
    app_state: dict[str, Any],
    **_: object,
) -> Connection:
    """uvicorn calls this, with all but the first two, for each connection that it accepts."""
    protocol = HttpProtocol(settings.max_head_bytes, config, server_state, app_state)
    return Connection(protocol, pool, settings.client_timeout)


class _Reading(Enum):
    """Where the parser is."""

    NOTHING_YET = auto()
    HEAD = auto()
    BODY = auto()
    BETWEEN_REQUESTS = auto()


_NOTHING_YET, _HEAD, _BODY, _BETWEEN_REQUESTS = _Reading  # a member is slow to look up


class HttpProtocol:
    """Serves a connection's requests one after another, each in a task of its own."""

    def __init__(
        self, max_head_bytes: int, config: Config, server: ServerState, app_state: dict[str, Any]
    ) -> None:
        self._max_head_bytes = max_head_bytes
        self._config = config
        self._app = config.loaded_app
        self._server = server
        self._app_state = app_state
        self._parser = self._new_parser()

        # The request that is being read.
        self._reading = _NOTHING_YET
        self._target = b""
        self._fields: Headers = []  # its headers, and then its trailers
        self._header_count = 0
        self._head_bytes = 0
        self._is_head_short = False  # for certain, without measuring it
        self._opening_read = b""  # if its head is at the start of the latest read

        self._known_head: KnownHead | None = None  # the latest, which the next may repeat
        self._repeat_bytes_left = 0  # of the body of a request that does

        self._unanswered: deque[Exchange] = deque()  # the one being served first
        self._refusal: Problem | None = None  # of the last request, after which nothing is read
        self._has_last_reply_left = False
        self._looks_without_progress = 1  # a whole period will have passed at the first look

    def _new_parser(self) -> HttpRequestParser:
        parser = HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # which it then ignores
        return parser

    # What the connection calls.

    def connection_made(self, transport: Connection) -> None:
        self.transport = transport
        self._server.connections.add(self)  # type: ignore[arg-type]
        self._app_state = self._app_state | {CONNECTION: transport}
        own, peer = map(transport.get_extra_info, ("sockname", "peername"))
        self._common_scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": own and own[:2],
            "client": peer and peer[:2],
            "root_path": "",
        }

    def connection_lost(self, exc: Exception | None) -> None:
        if self._unanswered:
            self._unanswered[0].wake()
        self._let_go()

    def _let_go(self) -> None:
        self._server.connections.discard(self)
        # These refer back to it, and would keep it until a full collection.
        self._unanswered.clear()
        del self._parser

    def pause_writing(self) -> None:
        """A reply asks the connection itself whether it may write."""

    def resume_writing(self) -> None:
        """See `pause_writing`."""

    def data_received(self, data: bytes) -> None:
        if self._refusal is not None:
            return
        if self._repeat_bytes_left:
            data = self._take_body_of_repeat(data, 0)
        elif (known := self._known_head) and self._is_idle() and known.begins(data):
            self._looks_without_progress = 0
            self._begin(known.scope, keeps_alive=True)
            self._repeat_bytes_left = known.body_bytes
            data = self._take_body_of_repeat(data, len(known.text))
        if data:
            self._parse(data)

    def _is_idle(self) -> bool:
        return self._reading is _BETWEEN_REQUESTS and not self._unanswered

    def _take_body_of_repeat(self, data: bytes, start: int) -> bytes:
        """Returns what follows the body. The parser sees nothing of this request."""
        end = start + self._repeat_bytes_left
        part = data[start:end]
        self._repeat_bytes_left -= len(part)
        if part:
            self.on_body(part)
        if not self._repeat_bytes_left:
            self.on_message_complete()
        return data[end:]

    def _parse(self, data: bytes) -> None:
        size = len(data)
        self._opening_read = b"" if self._reading in (_HEAD, _BODY) else data
        self._head_bytes += size  # until a head's end, or a part of a body, shows otherwise
        self._is_head_short = self._reading is not _HEAD and size < self._max_head_bytes // 2
        while data:
            try:
                self._parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                data = self._answer_upgrade(rest=data[upgrade.args[0] :])
            except HttpParserError as error:
                cause = error.__context__ or error
                if not isinstance(cause, Problem):
                    cause = Problem("malformed_body", f"invalid HTTP: {cause}")
                self._refuse(cause.detached())
                return
        self._opening_read = b""
        if self._head_bytes > self._max_head_bytes:  # a head or a trailer that does not end
            self._refuse(self._head_too_large())

    def turn_away(self, problem: Problem) -> None:
        if self._reading is _BODY:
            awaits_reply = len(self._unanswered) == 1 and not self._unanswered[0].has_head_left
        else:
            awaits_reply = self._reading is _HEAD and not self._unanswered
        if awaits_reply:
            self.transport.write(_last_reply(problem))

    def check_client(self, received: int, is_sending: bool) -> None:
        """Closes a connection that is idle, or whose request comes too slowly."""
        period = self.transport.timeout
        if self._reading is _BODY:
            is_excused = self._is_body_held_up() or received >= MIN_BYTES_PER_SECOND * period
        else:
            is_excused = bool(self._unanswered)
        if is_excused or is_sending or not self.transport.is_reading():
            self._looks_without_progress = 0
            return
        whole_periods = self._looks_without_progress
        self._looks_without_progress += 1
        if self._reading is _BETWEEN_REQUESTS:
            if whole_periods * period >= self._config.timeout_keep_alive:
                self.transport.close()
        elif whole_periods:
            self._refuse(Problem("request_timeout", "the request came too slowly (client_timeout)"))

    def _is_body_held_up(self) -> bool:
        """By us, and not by its client."""
        return len(self._unanswered) > 1 or any(map(Exchange.awaits_continue, self._unanswered))

    def shutdown(self) -> None:
        """Close once the requests that have begun are answered. uvicorn calls it at a stop."""
        if self._unanswered:
            self._unanswered[-1].keeps_alive = False
        else:
            self.transport.close()

    # What the parser calls. A `Problem` that is raised here stops it.

    def on_message_begin(self) -> None:
        if self._has_last_reply_left:
            raise Problem("malformed_body", "a request follows the connection's last")
        self._reading = _HEAD
        self._target = b""
        self._fields = []
        self._looks_without_progress = 0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        read = self._opening_read
        self._opening_read = b""  # which opens no later head
        self._known_head = None
        if not self._is_head_short:
            self._check_size_of_fields()
        if self._parser.should_upgrade():
            return  # the parser stops, and `_answer_upgrade` goes on
        if len(self._unanswered) >= MAX_PIPELINED:
            raise Problem("overloaded", f"more than {MAX_PIPELINED} requests are pipelined")
        scope = self._scope()
        keeps_alive = scope["http_version"] != "1.0" and self._parser.should_keep_alive()
        if keeps_alive:
            self._known_head = KnownHead.opening(read, scope)
        self._begin(scope, keeps_alive)

    def on_body(self, data: bytes) -> None:
        self._head_bytes = 0
        if self._unanswered:  # or it has had its reply already
            self._unanswered[-1].add_to_body(data)

    def on_chunk_complete(self) -> None:
        has_trailers = len(self._fields) > self._header_count
        if has_trailers:
            self._head_bytes = 0
            self._check_size_of_fields()
            if not self._parser.should_keep_alive():  # the parser would ignore later requests
                self.shutdown()

    def on_message_complete(self) -> None:
        if self._reading is _BODY:
            self._reading = _BETWEEN_REQUESTS
            if self._unanswered:
                self._unanswered[-1].end_body()
            elif self._has_last_reply_left:
                self.transport.close()

    def _scope(self) -> Scope:
        target = parse_url(self._target)
        raw_path = target.path or b"/"  # a whole URL may have none
        path = raw_path.decode("ascii")
        self._header_count = len(self._fields)
        scope = self._common_scope.copy()
        scope["http_version"] = self._parser.get_http_version()
        scope["method"] = self._parser.get_method().decode()
        scope["path"] = unquote(path) if "%" in path else path
        scope["raw_path"] = raw_path
        scope["query_string"] = target.query or b""
        scope["headers"] = tuple(self._fields)  # without the trailers that may follow
        return scope

    def _check_size_of_fields(self) -> None:
        texts = sum(map(len, chain.from_iterable(self._fields)))
        punctuation = len(b": \r\n") * len(self._fields)
        if len(self._target) + texts + punctuation > self._max_head_bytes:
            raise self._head_too_large()

    def _head_too_large(self) -> Problem:
        detail = f"the headers exceed {self._max_head_bytes} bytes (max_head_bytes)"
        return Problem("head_too_large", detail)

    # Serving.

    def _begin(self, scope: Scope, keeps_alive: bool) -> None:
        """For a request whose head has come."""
        scope = {**scope, "state": self._app_state.copy()}  # an application may change its own
        exchange = Exchange(scope, keeps_alive, self.transport, self._server, self._on_answered)
        self._reading = _BODY
        self._unanswered.append(exchange)
        if len(self._unanswered) == 1:
            self._start(exchange)
        else:
            self.transport.set_backlogged(True)

    def _start(self, exchange: Exchange) -> None:
        self._server.tasks.add(self.transport.loop.create_task(self._serve(exchange)))

    async def _serve(self, exchange: Exchange) -> None:
        try:
            is_refused = self._refusal is not None and not exchange.is_received
            if not is_refused:
                await self._app(exchange.scope, exchange.receive, exchange)
        except Exception as error:
            problem = as_problem(error)
            if not exchange.has_head_left:
                self.transport.write(_last_reply(problem))
        finally:
            self._server.tasks.discard(asyncio.current_task(self.transport.loop))
            if not exchange.is_answered:
                self.transport.close()

    def _on_answered(self) -> None:
        connection = self.transport
        if connection.is_lost:
            return
        exchange = self._unanswered.popleft()
        self._looks_without_progress = 0
        if not exchange.keeps_alive:
            self._has_last_reply_left = True
            # Or at the body's end. A client that is still sending would get a reset, and no reply.
            if exchange.is_received:
                connection.close()
        if connection.is_closing():
            return
        connection.resume_reading()
        if self._refusal is not None:
            self._refuse(self._refusal)
        elif len(self._unanswered) == 1:
            connection.set_backlogged(False)
        if self._unanswered:
            self._start(self._unanswered[0])

    def _refuse(self, problem: Problem) -> None:
        """Refuse the request that is being read, once those before it have had their replies."""
        self._refusal = problem
        if not (self._unanswered and self._unanswered[0].is_received):
            self.turn_away(problem)
            self.transport.close()

    # Offers of another protocol.

    def _answer_upgrade(self, rest: bytes) -> bytes:
        """Returns what is still to be parsed as HTTP."""
        offers = [value.lower() for name, value in self._fields if name == b"upgrade"]
        if not offers:
            self._refuse(Problem("method_not_allowed", "nothing answers CONNECT"))
        elif b"websocket" not in offers:
            return self._start_again_without_upgrade() + rest
        elif not self._target.isascii():  # uvicorn would fail, and log it
            self._refuse(Problem("malformed_body", "invalid HTTP: the target is not ASCII"))
        elif self._unanswered:  # their replies would arrive as frames
            self._refuse(Problem("malformed_body", "a handshake must wait for earlier replies"))
        else:
            self._become_websocket()
        return b""

    def _start_again_without_upgrade(self) -> bytes:
        """Java's client and `curl --http2` offer h2c, at which the parser skips their bodies."""
        headers = [(name, value) for name, value in self._fields if name != b"upgrade"]
        head = self._head_with(self._parser.get_http_version(), headers)
        self._parser = self._new_parser()
        return head

    def _become_websocket(self) -> None:
        handshake = self._head_with("1.1", self._fields)
        self._let_go()
        protocol = WebSocketProtocol(self._config, self._server, self._app_state)
        protocol.connection_made(self.transport)  # type: ignore[arg-type]
        self.transport.set_protocol(protocol)
        protocol.data_received(handshake)

    def _head_with(self, version: str, headers: Headers) -> bytes:
        first_line = b"%s %s HTTP/%s" % (self._parser.get_method(), self._target, version.encode())
        return head_of(first_line, headers)


def _last_reply(problem: Problem) -> bytes:
    """For a request that the application cannot answer."""
    body = JSON.encode(problem.details())
    headers = [
        (b"content-type", PROBLEM_JSON.encode()),
        (b"content-length", b"%d" % len(body)),
        CLOSE,
        *problem.headers(),
    ]
    return reply_head(problem.status, headers) + body
