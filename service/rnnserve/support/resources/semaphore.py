"""Permits, such as to use a thread, that keys share fairly."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class FairSemaphore:
    """One key may use all `count` permits, and a free one goes to the key that has fewest.

    A job is never interrupted. So a key that has no permit gets a spare one, of which there are as
    many again, and does not wait for the end of another key's job.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self.most = 2 * count
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def held_by(self, owner: str) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(granted)
        self._grant()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._running -= Counter([owner])
                self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._running.__getitem__)
            limit = self._count if self._running[owner] else self.most
            if self._running.total() >= limit:
                return
            queue = self._waiting.pop(owner)
            granted = queue.popleft()
            if queue:
                self._waiting[owner] = queue  # at the back, so that equal keys alternate
            if not granted.cancelled():
                self._running[owner] += 1
                granted.set_result(None)
