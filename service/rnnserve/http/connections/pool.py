"""Shares a worker's `max_connections` between keys.

A connection belongs to the key of its latest request. Until it has one it is anonymous, as
those of probes always are.
"""

from collections import OrderedDict, defaultdict
from time import monotonic
from typing import Protocol

_GRACE = 1.0  # seconds for which a new connection may be expected to bring its request


class PoolMember(Protocol):
    is_busy: bool

    def evict(self) -> None: ...


class ConnectionPool:
    """Keys hold at most `limit` connections. `spare` more let newcomers and probes be heard."""

    def __init__(self, limit: int, spare: int) -> None:
        self._limit = limit
        self._spare = spare
        self._anonymous: OrderedDict[PoolMember, float] = OrderedDict()  # and when they came
        self._key_of: dict[PoolMember, str] = {}
        self._by_key: dict[str, dict[PoolMember, None]] = defaultdict(dict)  # the oldest first

    def __len__(self) -> int:
        return len(self._anonymous) + len(self._key_of)

    def add(self, connection: PoolMember) -> None:
        self._anonymous[connection] = monotonic()
        if len(self) > self._limit + self._spare:
            self._evict(next(iter(self._anonymous)))

    def remove(self, connection: PoolMember) -> None:
        self._anonymous.pop(connection, None)
        key = self._key_of.pop(connection, None)
        if key is not None:
            del self._by_key[key][connection]

    def assign(self, connection: PoolMember, key: str) -> bool:
        """Whether the key may have this connection."""
        if connection not in self._key_of and not self._make_room(key):
            return False
        self.remove(connection)
        self._key_of[connection] = key
        self._by_key[key][connection] = None
        self._evict_stale_anonymous()
        return True

    def _make_room(self, key: str) -> bool:
        """When all are taken, the key that has most gives one up, unless the two are level."""
        if len(self._key_of) < self._limit:
            return True
        most = max(self._by_key.values(), key=len)
        if len(most) <= len(self._by_key[key]) + 1:
            return False
        idle = (connection for connection in most if not connection.is_busy)
        newest = next(reversed(most))  # of the busy ones, it has least to lose
        self._evict(next(idle, newest))
        return True

    def _evict_stale_anonymous(self) -> None:
        if len(self) > self._limit and self._anonymous:
            oldest, arrival = next(iter(self._anonymous.items()))
            if monotonic() - arrival > _GRACE:
                self._evict(oldest)

    def _evict(self, connection: PoolMember) -> None:
        self.remove(connection)
        connection.evict()
