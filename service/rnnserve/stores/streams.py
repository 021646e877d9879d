"""The half of a store's contract that keeps streams. See `base`."""

from collections.abc import Sequence
from typing import Literal, Protocol

REMEMBER_EXPIRED = 3600.0  # seconds for which an expired stream is told from an unknown one
REMEMBER_DAMAGED = 86_400.0  # the same, for a damaged one

# "lost" is said of every unknown id, for a while after the store lost streams that it cannot name.
Fate = Literal["expired", "damaged", "lost"]
# "over_share": what is left of `max_streams` is held back for other keys than the record's owner.
Opening = Literal["opened", "exists", "no_version", "full", "over_share"]


class StreamStore(Protocol):
    def now(self) -> float:
        """Seconds since 1970 on the one clock by which all its workers judge deadlines."""

    async def open_stream(self, cell: str, id: str, record: bytes, now: float) -> Opening:
        """Add a stream, in place of an expired one if need be. It keeps its version stored."""

    async def read_streams(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        """A record may be past its deadline. A damaged one is None, and `fates` tells of it."""

    async def commit_streams(
        self, cell: str, ids: Sequence[str], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        """Replace each record whose header is still `before`'s. Returns the others' positions."""

    async def close_stream(self, cell: str, id: str, before: bytes) -> bool:
        """Remove the record if its header is still `before`'s."""

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        """Ids in order, with their headers."""

    async def count_streams(self) -> dict[str, int]:
        """Of every cell. One that has expired counts until `expire` removes it."""

    async def fates(self, cell: str, ids: Sequence[str]) -> list[Fate | None]:
        """Why streams that have no record are gone, where that is known. New damage is logged."""
