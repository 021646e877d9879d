"""The states that this worker computed last. A stream whose state is here needs no replay."""

import time
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter

from rnnserve.support.resources.budget import MemoryBudget

# A header, and the state that belongs to it. The header holds the stream's epoch, version and seq.
CachedState = tuple[bytes, bytes]
_header_of = itemgetter(0)
_state_of = itemgetter(1)
_NOTHING = b"", b""

_KEEP_SECONDS = 60.0  # at least, unless memory is short. After twice that, an unused one is gone.
_OVERHEAD_BYTES = 450  # of each: its header, its address and its place in a dict


class _Period:
    """The states that were computed in one stretch of time."""

    def __init__(self) -> None:
        self.states: dict[tuple[str, str], dict[str, CachedState]] = {}  # by version and address
        self.nbytes = 0
        self.began = time.monotonic()


class StateCache:
    """States are dropped a period at a time, which spares each step the upkeep of an order."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._current = _Period()
        self._previous = _Period()
        budget.shrink_cache = self._begin_period

    def get(self, cell: str, version: str, addresses: Sequence[str]) -> list[CachedState | None]:
        """One may be out of date: compare its header with the store's."""
        current = self._current.states.get((cell, version), {})
        previous = self._previous.states.get((cell, version), {})
        return [current.get(address) or previous.get(address) for address in addresses]

    def states(
        self, cell: str, version: str, addresses: Sequence[str], headers: list[bytes]
    ) -> list[bytes] | None:
        """Those that belong to these headers, if all of them were computed lately."""
        kept = self._current.states.get((cell, version), {})
        found = list(map(kept.get, addresses, repeat(_NOTHING)))
        return list(map(_state_of, found)) if list(map(_header_of, found)) == headers else None

    def put(
        self,
        cell: str,
        version: str,
        addresses: Sequence[str],
        headers: Sequence[bytes],
        states: Sequence[bytes],
    ) -> None:
        if not states:
            return
        kept = self._current.states.setdefault((cell, version), {})
        count_before = len(kept)
        kept.update(zip(addresses, zip(headers, states, strict=True), strict=True))
        if len(kept) == count_before:
            return
        self._current.nbytes += (len(kept) - count_before) * (len(states[0]) + _OVERHEAD_BYTES)
        if self._current.nbytes > self._budget.most_cached // 2:
            self._begin_period()
        self._budget.set_cached(self._current.nbytes + self._previous.nbytes)

    def drop_unused(self) -> None:
        if time.monotonic() > self._current.began + _KEEP_SECONDS:
            self._begin_period()

    def _begin_period(self) -> None:
        self._previous = self._current
        self._current = _Period()
        self._budget.cached = self._previous.nbytes
