"""One worker's memory budget. A request reserves memory before it takes any."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from rnnserve.support.resources import shares
from rnnserve.support.settings import KIB, Settings
from rnnserve.wire.problems import Problem

PATIENCE = 1.0  # seconds for which a request waits for memory
_MOST_WAITERS = 128  # since every release looks at all of them

_LARGE = 512 * KIB  # a larger request leaves the last part of the budget to the small ones
_SMALL_PART = 16


class _Waiter(NamedTuple):
    reservation: Reservation
    size: int
    granted: asyncio.Future[None]


class MemoryBudget:
    """Loaded weights take their part first, and requests share the rest.

    Cached states of streams use up to half of that rest, and give way to any request.
    """

    def __init__(self, settings: Settings) -> None:
        self.limit = settings.memory_budget()
        self.used = 0  # by requests
        self.cached = 0
        self.shrink_cache: Callable[[], None] = lambda: None  # lowers `cached`, in the end to 0
        self._room = self.limit  # for requests
        self._keys = settings.key_count()
        self._max_buffered = settings.max_buffered_bytes
        self._by_owner: dict[str, int] = defaultdict(int)
        self._large_bodies = 0
        self._waiters: list[_Waiter] = []
        self._waiting = shares.QueueShares(_MOST_WAITERS)

    def set_weights(self, size: int) -> None:
        """Stored models are always loaded, so requests keep some room whatever those take."""
        self._room = self.limit - min(size, weights_limit(self.limit))
        self._fit_cache()
        self._wake()

    @property
    def most_cached(self) -> int:
        return self._room // 2

    def set_cached(self, size: int) -> None:
        self.cached = size
        self._fit_cache()

    def _fit_cache(self) -> None:
        while self.cached > max(0, min(self.most_cached, self._room - self.used)):
            self.shrink_cache()

    @property
    def largest(self) -> int:
        """The most that one request can ever get."""
        return self._ceiling(self._room, self._room)

    def _ceiling(self, of_request: int, of_owner: int) -> int:
        ceiling = shares.ceiling(self._room, self._keys, of_owner)
        if of_request > _LARGE:
            return ceiling - self._room // _SMALL_PART
        return ceiling

    def _wake(self) -> None:
        """The keys that hold least go first, and each key's requests in the order of arrival."""
        self._waiters.sort(key=lambda waiter: self._by_owner[waiter.reservation.owner])
        for reservation, size, granted in self._waiters:
            if not granted.done() and reservation.try_add(size):
                granted.set_result(None)


def weights_limit(budget: int) -> int:
    return budget - budget // 8


class Reservation:
    """What one request holds. Its transport releases it when the reply has left."""

    __slots__ = ("_body", "_budget", "owner", "size")

    def __init__(self, budget: MemoryBudget, owner: str) -> None:
        self._budget = budget
        self._body = 0
        self.owner = owner
        self.size = 0

    @property
    def most_to_add(self) -> int:
        return self._budget.largest - self.size

    def check(self, size: int) -> None:
        """Refuse `size` more bytes if they would not fit even on an idle worker."""
        if size > self.most_to_add and self.size + size > _LARGE:
            raise Problem(
                "limit_exceeded",
                f"this request needs about {self.size + size} bytes of memory, and one can have "
                f"at most {self._budget.largest} (max_memory_bytes)",
            )

    def try_add(self, size: int) -> bool:
        budget = self._budget
        of_owner = budget._by_owner[self.owner] + size
        used = budget.used + size
        # The first half is open to all, which spares most requests the full rule.
        if 2 * used > budget._room and used > budget._ceiling(self.size + size, of_owner):
            return False
        budget._by_owner[self.owner] = of_owner
        budget.used = used
        self.size += size
        if used + budget.cached > budget._room:
            budget._fit_cache()
        return True

    def add_now(self, size: int) -> None:
        """Refuses what does not fit at once."""
        if not self.try_add(size):
            self.check(size)
            raise _short_of_memory()

    async def add(self, size: int) -> None:
        """Waits briefly for what does not fit at once."""
        if self.try_add(size):
            return
        self.check(size)
        budget = self._budget
        if not budget._waiting.has_room_for(self.owner):
            raise _short_of_memory()
        waiter = _Waiter(self, size, asyncio.get_running_loop().create_future())
        budget._waiters.append(waiter)
        budget._waiting.take(self.owner)
        try:
            await asyncio.wait([waiter.granted], timeout=PATIENCE)
        finally:
            budget._waiters.remove(waiter)
            budget._waiting.give_back(self.owner)
        if not waiter.granted.done():
            raise _short_of_memory()

    def count_body(self, size: int) -> None:
        """Hold a body that has grown to `size` bytes to `max_buffered_bytes`, where that is set.

        Only other bodies shut one out, so a file may be longer than that limit.
        """
        budget = self._budget
        if budget._max_buffered is None or size <= _LARGE:
            return
        others = budget._large_bodies - self._body
        if others >= budget._max_buffered:
            raise Problem("overloaded", "too many large bodies are under way (max_buffered_bytes)")
        budget._large_bodies = others + size
        self._body = size

    def give_back(self, size: int) -> None:
        budget = self._budget
        self.size -= size
        budget.used -= size
        budget._by_owner[self.owner] -= size
        if budget._waiters:
            budget._wake()

    def keep(self, size: int) -> None:
        """Hold exactly `size` bytes from now on, such as those of the encoded reply."""
        if self._body:
            self._budget._large_bodies -= self._body
            self._body = 0
        self.give_back(self.size - size)

    def release(self) -> None:
        self.keep(0)


def _short_of_memory() -> Problem:
    return Problem(
        "overloaded", "other requests hold the memory that this needs (max_memory_bytes)"
    )
