"""Small work runs on the event loop, where it is cheapest, and large work beside it."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any

from anyio import to_process

import rnncell
from rnnserve.support.resources.semaphore import FairSemaphore
from rnnserve.support.resources.shares import QueueShares
from rnnserve.wire.problems import Problem

# Costs are counted in multiply-adds.
LOOP_COST = 2**26  # a millisecond or two
COST_OF_VALUE = 64  # to convert, check or copy one number
_LONG_COST = 2**32  # some fifty milliseconds, for which a shorter job does not wait

_STOPPING_SECONDS = 1.0  # that a cancelled job is waited for; the engine takes milliseconds
_POLLS_BETWEEN_JOBS = 16  # of the sockets. The loop accepts only one connection in each.


class Offload:
    """Threads for work that releases the GIL, and processes for work that does not.

    Keys share each kind fairly. A job whose task is cancelled leaves its queue, or is stopped.
    """

    def __init__(self, threads: int, max_jobs: int) -> None:
        # Steps never wait for whole sequences, nor short jobs for long ones. Short jobs come in
        # crowds, and more of them than CPUs would starve the loop.
        self._threads = {
            (is_live, is_long): FairSemaphore(max(3, threads) if is_long else threads)
            for is_live in (False, True)
            for is_long in (False, True)
        }
        most_threads = sum(permits.most for permits in self._threads.values())
        self._executor = ThreadPoolExecutor(most_threads, "rnnserve-job")
        self._processes = FairSemaphore(max(2, threads))
        self._loop_time = FairSemaphore(1)
        self._queries = FairSemaphore(1)
        self._queue = QueueShares(max_jobs)
        # Or a new process would import any Python file that lies in the working directory.
        os.environ["PYTHONSAFEPATH"] = "1"

    @property
    def jobs(self) -> int:
        """How many are waiting or running."""
        return self._queue.total

    def admit(self, owner: str, cost: int = LOOP_COST + 1) -> None:
        """Refuse large work while this key has no room in the queue."""
        if cost > LOOP_COST and not self._queue.has_room_for(owner):
            raise Problem("overloaded", "too many large requests are waiting (max_queued_jobs)")

    async def run[Outcome](
        self,
        owner: str,
        cost: int,
        function: Callable[..., Outcome],
        *args: Any,
        is_live: bool = False,
    ) -> Outcome:
        """`is_live` marks the work of a stream's step."""
        if cost <= LOOP_COST:
            return function(*args)
        permits = self._threads[is_live, cost > _LONG_COST]
        return await self._queued(owner, permits, partial(self._in_thread, function, *args))

    async def in_process[Outcome](self, owner: str, function: Callable[[], Outcome]) -> Outcome:
        """The function and its result must be picklable."""
        job = partial(to_process.run_sync, function, cancellable=True)
        return await self._queued(owner, self._processes, job)

    async def between_polls[Outcome](
        self, owner: str, function: Callable[..., Outcome], *args: Any
    ) -> Outcome:
        """For a millisecond's work that holds the GIL. A crowd of it would hold up the loop."""
        job = partial(self._after_polls, function, *args)
        return await self._queued(owner, self._loop_time, job)

    def query(self, owner: str) -> AbstractAsyncContextManager[None]:
        """Held for a listing or the like. Its thread takes the GIL, so one runs at a time."""
        return self._queries.held_by(owner)

    async def close(self) -> None:
        """The loop goes on meanwhile, so that the last replies and closes leave."""
        await asyncio.to_thread(self._executor.shutdown)

    async def _queued[Outcome](
        self, owner: str, permits: FairSemaphore, job: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        self._queue.take(owner)
        try:
            await permits.acquire(owner)
            try:
                return await job()
            finally:
                permits.release(owner)
        finally:
            self._queue.give_back(owner)

    async def _after_polls[Outcome](self, function: Callable[..., Outcome], *args: Any) -> Outcome:
        for _ in range(_POLLS_BETWEEN_JOBS if self.jobs > 1 else 1):
            await asyncio.sleep(0)
        return function(*args)

    async def _in_thread[Outcome](self, function: Callable[..., Outcome], *args: Any) -> Outcome:
        loop = asyncio.get_running_loop()
        cancellation = rnncell.Cancellation()
        has_ended = asyncio.Event()

        def job() -> Outcome:
            with cancellation:
                return function(*args)

        running = self._executor.submit(job)
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(has_ended.set))
        try:
            await has_ended.wait()
        except asyncio.CancelledError:
            cancellation.cancel()
            # Until it has stopped, it still holds its thread and its memory.
            with suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), _STOPPING_SECONDS)
            raise
        return running.result()
