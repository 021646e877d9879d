"""Flushes the journal beside the event loop. All who wait share a flush."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from queue import SimpleQueue

from rnnserve.stores.embedded.journal.ring import FLUSHED, Ring


class Flusher:
    """`mend` makes the next flush cover what a failed one has left out."""

    def __init__(self, ring: Ring, mend: Callable[[], Awaitable[None]]) -> None:
        self._ring = ring
        self._mend = mend
        self._loop = asyncio.get_running_loop()
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._is_busy = False
        self._mending: asyncio.Task[None] | None = None
        self._has_failed = False
        # An executor would take several times as long to hand over and back.
        self._orders: SimpleQueue[bool] = SimpleQueue()  # True to flush, and False to end
        self._thread = threading.Thread(target=self._serve, name="rnnserve-flusher", daemon=True)
        self._thread.start()

    async def close(self) -> None:
        if self._mending:
            await self._mending
        self._orders.put(False)
        await asyncio.to_thread(self._thread.join)

    async def flushed(self, position: int) -> None:
        """Return once all before it is on the disk."""
        if position <= self._ring.marks[FLUSHED]:
            return
        done = self._loop.create_future()
        self._waiters.append((position, done))
        if not self._is_busy:
            self._begin()
        await done

    def _begin(self) -> None:
        self._is_busy = True
        if self._has_failed:
            self._mending = self._loop.create_task(self._mend_and_begin())
        else:
            self._orders.put(True)

    async def _mend_and_begin(self) -> None:
        try:
            await self._mend()
        except OSError as error:
            self._finish(error)
        else:
            self._orders.put(True)

    def _serve(self) -> None:
        while self._orders.get():
            try:
                self._ring.flush()
            except OSError as error:
                self._loop.call_soon_threadsafe(self._finish, error)
            else:
                self._loop.call_soon_threadsafe(self._finish, None)

    def _finish(self, failure: OSError | None) -> None:
        self._is_busy = False
        self._has_failed = failure is not None
        waiters = self._waiters
        self._waiters = []
        for position, done in waiters:
            if done.cancelled():
                continue
            if failure:
                done.set_exception(failure)
            elif position <= self._ring.marks[FLUSHED]:
                done.set_result(None)
            else:
                self._waiters.append((position, done))
        if self._waiters:
            self._begin()
