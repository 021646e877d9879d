"""Permits, such as to use a thread, that keys share fairly."""

import asyncio
from collections import deque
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
        self._holders: list[str] = []  # of each permit that is in use
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def held_by(self, owner: str) -> AsyncIterator[None]:
        await self.acquire(owner)
        try:
            yield
        finally:
            self.release(owner)

    async def acquire(self, owner: str) -> None:
        if len(self._holders) < self._count:  # so nobody is waiting
            self._holders.append(owner)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(owner, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(owner)
            raise

    def release(self, owner: str) -> None:
        self._holders.remove(owner)
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._holders.count)
            limit = self._count if owner in self._holders else self.most
            if len(self._holders) >= limit:
                return
            queue = self._waiting.pop(owner)
            granted = queue.popleft()
            if queue:
                self._waiting[owner] = queue  # at the back, so that equal keys alternate
            if not granted.cancelled():
                self._holders.append(owner)
                granted.set_result(None)
