"""Shares a worker's `max_connections` between keys.

A connection belongs to the key of its latest request. Until it has one it is anonymous, as
those of probes always are.
"""

from collections import OrderedDict, defaultdict
from time import monotonic
from typing import Protocol

_GRACE = 1.0  # seconds for which a new connection may be expected to bring its request


class Member(Protocol):
    def evict(self) -> None: ...


class Share:
    """One key's connections, with the least recently used first."""

    def __init__(self) -> None:
        self.idle: OrderedDict[Member, None] = OrderedDict()
        self.busy: OrderedDict[Member, None] = OrderedDict()

    @property
    def size(self) -> int:
        return len(self.idle) + len(self.busy)


class ConnectionPool:
    """Keys hold at most `limit` connections. `spare` more let newcomers and probes be heard."""

    def __init__(self, limit: int, spare: int) -> None:
        self._limit = limit
        self._spare = spare
        self._anonymous: OrderedDict[Member, float] = OrderedDict()  # with their times of arrival
        self._shares: dict[str, Share] = defaultdict(Share)
        self._share_of: dict[Member, Share] = {}

    @property
    def size(self) -> int:
        return len(self._anonymous) + len(self._share_of)

    def add(self, connection: Member) -> None:
        self._anonymous[connection] = monotonic()
        if self.size > self._limit + self._spare:
            self._evict(next(iter(self._anonymous)))

    def remove(self, connection: Member) -> None:
        self._anonymous.pop(connection, None)
        share = self._share_of.pop(connection, None)
        if share is not None:
            share.idle.pop(connection, None)
            share.busy.pop(connection, None)

    def begin_request(self, connection: Member, key: str) -> bool:
        """Whether the key may have this connection."""
        share = self._shares[key]
        if connection in share.idle:
            del share.idle[connection]
        else:
            if connection not in self._share_of and not self._make_room(share):
                return False
            self.remove(connection)
            self._share_of[connection] = share
            self._evict_stale_anonymous()
        share.busy[connection] = None
        return True

    def end_request(self, connection: Member) -> None:
        share = self._share_of.get(connection)
        if share is not None:
            share.busy.pop(connection, None)
            share.idle[connection] = None

    def _make_room(self, share: Share) -> bool:
        """When all are taken, the key that has most gives one up, unless they are level."""
        if len(self._share_of) < self._limit:
            return True
        largest = max(self._shares.values(), key=lambda each: each.size)
        if largest.size <= share.size + 1:
            return False
        if largest.idle:
            self._evict(next(iter(largest.idle)))
        else:
            self._evict(next(reversed(largest.busy)))  # the newest has least work to lose
        return True

    def _evict_stale_anonymous(self) -> None:
        if self.size > self._limit and self._anonymous:
            oldest, arrival = next(iter(self._anonymous.items()))
            if monotonic() - arrival > _GRACE:
                self._evict(oldest)

    def _evict(self, connection: Member) -> None:
        self.remove(connection)
        connection.evict()
