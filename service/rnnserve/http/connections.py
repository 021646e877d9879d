"""Limits on connections, which uvicorn lacks: how many, how slow, and how long a head."""

import asyncio
import sys
from http import HTTPStatus
from itertools import chain
from typing import Any, cast

from httptools import HttpParserUpgrade, HttpRequestParser
from websockets.frames import Frame

from rnnserve.http.exchange import PROBLEM_JSON
from rnnserve.http.protocol import CorkedProtocol, SocketProtocol
from rnnserve.http.websocket import RESTART
from rnnserve.support.offload import LOOP_BODY_BYTES
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings
from rnnserve.wire.encodings import JSON

SURPLUS = "surplus"  # in the state of a request on a connection past the limit
MIN_BYTES_PER_SECOND = 512  # of a body or a reply
MAX_UNREAD_PONGS = 1024  # for a WebSocket's client whose buffers are full already

_MOST_SURPLUS = 1024  # connections that are told why they are refused, or are probes
_TRY_LATER = 1013  # the code with which an overloaded WebSocket closes
_LEAST_FRAGMENT = 1024  # bytes. A shorter one would hold much more memory than is counted.
_FULL_READ = 2**17  # bytes, after which the loop might go on reading the same socket


class HttpConnection(CorkedProtocol):
    """Looks at its client once in every `client_timeout`, so a request needs no timer."""

    def __init__(self, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._max_connections, self._patience = settings.max_connections, settings.client_timeout
        self._max_head_bytes = settings.max_head_bytes
        self._head_bytes = self._body_bytes = 0
        self._is_ending = False  # it reads no more, and closes after the replies that it owes
        self._declined_at: int | None = None  # where, in the latest read, an upgrade's head ends
        self._idle_seconds = 0.0
        self._last_look: tuple[object, int] | None = (None, 0)  # which request, and how far

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(self._patience, self._look)
        if (surplus := len(self.connections) - self._max_connections) > _MOST_SURPLUS:
            transport.abort()
        elif surplus > 0:
            self.app_state, self.deadline = self.app_state | {SURPLUS: True}, 0  # one request

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _should_upgrade(self) -> bool:
        """Any that the parser takes for one, or uvicorn would run it without its body."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        if not super()._should_upgrade():
            self._declined_at = cast(HttpParserUpgrade, sys.exception()).args[0]
        elif self.cycle and not self.cycle.response_complete:  # whose reply would come as frames
            self._end_after_replies()
        else:
            self._watch.cancel()
            super().handle_websocket_upgrade()

    def _start_again_without_upgrade(self, rest: bytes) -> bytes:
        """Java's client and `curl --http2` offer h2c, at which the parser skips their bodies."""
        target = self.parser.get_method(), self.url, self.parser.get_http_version().encode()
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        self._declined_at, self.parser = None, HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has
        return b"".join([b"%s %s HTTP/%s\r\n" % target, *lines, b"\r\n", rest])

    def data_received(self, data: bytes) -> None:
        if self._is_ending:
            return
        # Bounds a head or trailer that never ends, to the limit and the read in which it began.
        self._head_bytes += len(data)  # until the head's end, or a part of a body, shows otherwise
        CorkedProtocol.data_received(self, data)  # `super()` is slow enough to matter here
        while self._declined_at is not None:
            data = self._start_again_without_upgrade(data[self._declined_at :])
            CorkedProtocol.data_received(self, data)
        if self._head_bytes > self._max_head_bytes:
            self._end(self._head_too_large())

    def on_headers_complete(self) -> None:
        self._measure_fields()
        self.scope["headers"] = self.headers.copy()  # uvicorn would add the trailers to them
        self._cycle_before = self.cycle
        CorkedProtocol.on_headers_complete(self)

    def on_chunk_complete(self) -> None:
        if len(self.headers) > len(cast(list[Any], self.scope["headers"])):
            self._measure_fields()
            self.cycle.keep_alive &= self.parser.should_keep_alive()  # which heeds trailers too

    def _measure_fields(self) -> None:
        texts = sum(map(len, chain.from_iterable(self.headers)))
        if len(self.url) + texts + 4 * len(self.headers) > self._max_head_bytes:
            raise self._head_too_large()  # stops the parser before the request has any effect
        self._head_bytes = 0

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes += len(body)
        CorkedProtocol.on_body(self, body)

    def send_400_response(self, msg: str) -> None:
        """uvicorn calls it while it handles the parser's error."""
        error = cast(Exception, sys.exception())
        ours, self._head_bytes = error.__context__, 0
        invalid = Problem("malformed_body", f"invalid HTTP: {error}")
        self._end(ours if isinstance(ours, Problem) else invalid)

    def _head_too_large(self) -> Problem:
        detail = f"the headers exceed {self._max_head_bytes} bytes (max_head_bytes)"
        return Problem("head_too_large", detail)

    def _look(self) -> None:
        self._watch = self.loop.call_later(self._patience, self._look)
        unsent = self.transport.get_write_buffer_size()
        is_idle = not unsent and self._is_answered()
        last, progress = self._last_look, self._body_bytes - unsent
        is_clients_turn = unsent or is_idle or self._awaits_request()
        self._last_look = (self.scope, progress) if is_clients_turn else None
        if not (is_clients_turn and last and last[0] is self.scope):
            self._idle_seconds = 0.0
        elif is_idle:
            self._idle_seconds += self._patience
            if self._idle_seconds >= self.timeout_keep_alive:
                self.transport.close()
        elif not 0 <= progress - last[1] < MIN_BYTES_PER_SECOND * self._patience:
            return
        elif unsent or self.transport.is_closing():
            self.transport.abort()
        else:
            self._end(Problem("request_timeout", "the request came too slowly (client_timeout)"))

    def _is_answered(self) -> bool:
        """Whether the latest request, of which a first byte has come, has had its reply."""
        return bool(self.cycle) and self.cycle.scope is self.scope and self.cycle.response_complete

    def _awaits_request(self) -> bool:
        if not (cycle := self.cycle) or cycle.response_complete:
            return True
        return cycle.more_body and not (self.flow.read_paused or cycle.waiting_for_100_continue)

    def _end_after_replies(self) -> None:
        self._is_ending = True
        self.cycle.keep_alive = False  # which tells the client to send the rest again

    def _end(self, problem: Problem) -> None:
        """Refuse the request that is being read. Those pipelined before it get their replies."""
        self._is_ending, transport = True, self.transport
        if self.pipeline and self.cycle.more_body:
            self.pipeline.popleft()
            self.cycle = self._cycle_before
        if self.cycle and not (self.cycle.more_body or self.cycle.response_complete):
            self._end_after_replies()
            return
        if self.scope and not (self._is_answered() or transport.is_closing()):
            body, status = JSON.encode(problem.details()), HTTPStatus(problem.status)
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: {PROBLEM_JSON}\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            transport.write(head.encode() + body)
        if self.cycle:
            self.cycle.disconnected = True  # so that its handler's reply goes nowhere
        transport.close()


class SocketConnection(SocketProtocol):
    _unfinished = 0  # bytes of a message
    _unread_pongs = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._unread_pongs > MAX_UNREAD_PONGS:
            self.transport.abort()
        elif len(data) >= _FULL_READ and not (self.read_paused or self.transport.is_closing()):
            self.transport.pause_reading()  # 32 such reads of tiny frames would take seconds
            self.loop.call_soon(self._read_on)
        if self._unfinished or self.frames or self.conn.reader.buffer:
            self._unfinished = len(self.conn.reader.buffer) + sum(map(len, self.frames))
            buffers = self.app_state["service"].buffers
            if self._unfinished <= LOOP_BODY_BYTES:
                buffers.release(self)
            elif not (buffers.hold(self, self._unfinished) or self.close_sent):
                self.conn.fail(_TRY_LATER, "too many large messages (max_buffered_bytes)")
                self.handle_parser_exception()

    def _read_on(self) -> None:
        if not (self.read_paused or self.transport.is_closing()):
            self.transport.resume_reading()

    def handle_cont(self, event: Frame) -> None:
        if len(self.frames[-1]) < _LEAST_FRAGMENT:
            event.data = b"".join((self.frames.pop(), event.data))
        super().handle_cont(event)

    def handle_ping(self) -> None:
        self._unread_pongs += not self.writable.is_set()
        super().handle_ping()

    def resume_writing(self) -> None:
        self._unread_pongs = 0
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.app_state["service"].buffers.release(self)
        super().connection_lost(exc)

    def keepalive_timeout(self) -> None:
        super().keepalive_timeout()
        self.transport.abort()  # a client that reads nothing would never let it close

    def shutdown(self) -> None:
        """Let the application answer what it has taken, and close. uvicorn would close at once."""
        if not self.handshake_complete or self.close_sent:
            super().shutdown()
            return
        self.close_timeout = 1
        self.queue.put_nowait({"type": "websocket.disconnect", "code": RESTART})
