"""What every store does. Each call is atomic for all the workers that share the store.

A call that returns has lasted. One that cannot raises `storage_full` or `store_unavailable`, and
has changed nothing, or `outcome_unknown` if the store went away before it had answered.
A full store can still close, expire and delete.

A stream is a `records.Record`, kept under its address. A store gives a record back as it was
given, or not at all: it finds damage by checksums, and the stream is then gone.
"""

from typing import Protocol

from rnnserve.stores.cells import CellStore
from rnnserve.stores.streams import StreamStore
from rnnserve.wire.problems import Problem


class StandbyStore(Problem):
    """The store's address leads to a read-only copy. Unlike an outage, that may never end."""


class Store(CellStore, StreamStore, Protocol):
    async def expire(self, now: float) -> None:
        """Remove expired streams, and the versions that nothing keeps."""

    async def size(self) -> int | None:
        """The bytes that it takes, on the disk or in Redis' memory. None if it does not tell."""
