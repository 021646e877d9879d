"""One client's connection, for as long as it lasts, whether it speaks HTTP or WebSocket."""

import asyncio
from typing import Any, Protocol, cast

from rnnserve.http.connections.polling import Poller
from rnnserve.http.connections.pool import ConnectionPool
from rnnserve.support.resources.budget import Reservation
from rnnserve.wire.problems import Problem

CONNECTION = "rnnserve.connection"  # the key of a request's `Connection` in its scope's state
MIN_BYTES_PER_SECOND = 512  # of a body or a reply
UNCOUNTED_BYTES = 2**14  # which a connection may buffer outside the memory budget

RESTART = 1012  # the code with which a WebSocket closes at a stop
TRY_LATER = 1013  # and when connections or memory are short

_FULL_READ = 2**17  # bytes, after which the loop might go on reading the same socket


class WireProtocol(Protocol):
    """An asyncio protocol that also takes part in the connection's limits."""

    def connection_made(self, transport: Any) -> None: ...
    def connection_lost(self, exc: Exception | None) -> None: ...
    def data_received(self, data: bytes) -> None: ...
    def pause_writing(self) -> None: ...
    def resume_writing(self) -> None: ...

    def check_client(self, received: int, is_sending: bool) -> None:
        """Called once in every `client_timeout`, with the bytes that have come since."""

    def turn_away(self, problem: Problem) -> None:
        """Tell the client why its connection is about to close, if there is a way."""


class Connection(asyncio.Protocol):
    """Stands between the socket and the protocol of HTTP or WebSocket.

    To the socket it is asyncio's protocol, and to those two it is asyncio's transport. It looks at
    its client once in every `timeout` seconds, so that no request needs a timer.
    """

    def __init__(self, protocol: WireProtocol, pool: ConnectionPool, timeout: float) -> None:
        self.timeout = timeout
        self.is_lost = False
        self.is_busy = False  # with a request or a WebSocket
        self.task_to_cancel: asyncio.Task[Any] | None = None  # if the client hangs up
        self.admission: Any = None  # the dispatcher's, of the latest request
        self._key: str | None = None
        self._protocol = protocol
        self._pool = pool
        self.loop = asyncio.get_running_loop()
        self._poller = Poller(self.loop)

        self.is_writable = True  # until more than a little is waiting to leave
        self._drained = asyncio.Event()
        self._wants_pause = False  # by the protocol's last word
        self._is_backlogged = False
        self._is_read_paused = False

        self._received = 0  # since the last look
        self._written = 0
        self._written_at_look = 0
        self._sent_at_look = 0

        self._incoming: Reservation | None = None
        self._incoming_bytes = 0
        self._last_read = 0
        self._read_before = 0

    # What the application uses.

    def claim(self, key: str) -> bool:
        """Whether this key may have the connection."""
        if key != self._key and not self.is_closing():
            if not self._pool.assign(self, key):
                return False
            self._key = key
        return True

    async def drain(self) -> None:
        """Wait until what was written has left, or the connection is lost."""
        while not self.is_writable:
            self._drained.clear()
            await self._drained.wait()

    def count_incoming(self, memory: Reservation) -> None:
        """From now on, charge what has come in until `take_incoming` says that it was taken."""
        self._incoming = memory

    def take_incoming(self, size: int) -> None:
        # Frames' heads are never taken. But reading stops one read after a whole message, so no
        # more than two reads can be left.
        left = self._incoming_bytes - size
        most = self._last_read + self._read_before
        self._incoming_bytes = left if left < most else most
        if self._incoming is not None and self._incoming.size:
            is_much = self._incoming_bytes > UNCOUNTED_BYTES
            self._incoming.keep(self._incoming_bytes if is_much else 0)

    # What the pool and the protocols use.

    def evict(self) -> None:
        self._turn_away(too_many_connections())

    def set_backlogged(self, is_backlogged: bool) -> None:
        """While it is, reading stays paused whatever the protocol asks."""
        self._is_backlogged = is_backlogged
        self._read_on()

    # The protocol of the socket.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._socket.set_write_buffer_limits(high=UNCOUNTED_BYTES)
        self.is_closing = self._socket.is_closing
        self.get_extra_info = self._socket.get_extra_info
        self.close = self._socket.close
        self.abort = self._socket.abort
        self._timer = self.loop.call_later(self.timeout, self._look)
        self._protocol.connection_made(self)
        self._pool.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._on_drained()
        self._timer.cancel()
        self._pool.remove(self)
        if self._incoming is not None:
            self._incoming.release()
            self._incoming = None
        if self.task_to_cancel is not None:
            self.task_to_cancel.cancel()
        self._protocol.connection_lost(exc)
        del self._protocol  # which refers back to it, and would keep both until a collection

    def data_received(self, data: bytes) -> None:
        self._poller.on_read()
        size = len(data)
        self._received += size
        if self._wants_pause or self._is_backlogged:
            self._stop_reading()
        elif size >= _FULL_READ:  # give other connections a turn
            self._stop_reading()
            self.loop.call_soon(self._read_on)
        if self._incoming is not None:
            self._incoming_bytes += size
            self._read_before = self._last_read
            self._last_read = size
            if self._incoming_bytes > UNCOUNTED_BYTES and not self._charge_incoming(self._incoming):
                return
        self._protocol.data_received(data)

    def pause_writing(self) -> None:
        self.is_writable = False
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._on_drained()
        self._protocol.resume_writing()

    def _on_drained(self) -> None:
        self.is_writable = True
        self._drained.set()

    # The transport of the HTTP or WebSocket protocol.

    def write(self, data: bytes | memoryview) -> None:
        if not self.is_closing():
            self._written += len(data)
            self._socket.write(data)
            self._poller.on_write()

    def pause_reading(self) -> None:
        """Takes effect only when more comes, since a socket that is not read hides a hang-up."""
        self._wants_pause = True

    def resume_reading(self) -> None:
        self._wants_pause = False
        if self._is_read_paused:
            self._read_on()

    def is_reading(self) -> bool:
        return not self._is_read_paused

    def set_protocol(self, protocol: WireProtocol) -> None:
        self._protocol = protocol

    def _stop_reading(self) -> None:
        if not (self._is_read_paused or self.is_closing()):
            self._is_read_paused = True
            self._socket.pause_reading()

    def _read_on(self) -> None:
        must_wait = self._wants_pause or self._is_backlogged
        if self._is_read_paused and not must_wait and not self.is_closing():
            self._is_read_paused = False
            self._socket.resume_reading()

    def _charge_incoming(self, memory: Reservation) -> bool:
        try:
            memory.count_body(self._incoming_bytes)
            memory.add_now(self._incoming_bytes - memory.size)
        except Problem as problem:
            self._turn_away(problem)
            return False
        return True

    def _turn_away(self, problem: Problem) -> None:
        self._protocol.turn_away(problem)
        if self._socket.get_write_buffer_size():
            self.abort()  # closing would wait for the client to read it all
        else:
            self.close()

    def _look(self) -> None:
        self._timer = self.loop.call_later(self.timeout, self._look)
        unsent = self._socket.get_write_buffer_size()
        sent = self._written - unsent
        waited_all_along = sent < self._written_at_look
        if waited_all_along and sent - self._sent_at_look < MIN_BYTES_PER_SECOND * self.timeout:
            self.abort()
        else:
            self._protocol.check_client(self._received, is_sending=unsent > 0)
        self._received = 0
        self._written_at_look = self._written
        self._sent_at_look = sent


def too_many_connections() -> Problem:
    return Problem("overloaded", "too many connections are open (max_connections)")
