"""The half of a store's contract that keeps streams. See `base`."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, Protocol

from rnnserve.stores.records import Record

REMEMBER_EXPIRED = 3600.0  # seconds for which an expired stream is told from an unknown one
REMEMBER_DAMAGED = 86_400.0  # the same, for a damaged one

# "lost" is said of every unknown id, for a while after the store lost streams that it cannot name.
Fate = Literal["expired", "damaged", "lost"]
# "over_share": what is left of `max_streams` is held back for other keys than the stream's owner.
Opening = Literal["opened", "exists", "no_version", "full", "over_share"]
Replacing = Literal["replaced", "changed", "no_version"]


class Commit(NamedTuple):
    """The steps of a batch, as columns with an entry for each stream.

    A piece becomes the last of as many as its new header counts. So it joins the log, or is a
    checkpoint that replaces all the others. An empty piece changes the header alone.
    """

    addresses: Sequence[str]
    before: Sequence[bytes]  # the headers as they were read
    after: Sequence[bytes]
    pieces: Sequence[bytes]

    def without(self, rows: Collection[int]) -> Commit:
        kept = sorted(set(range(len(self.addresses))).difference(rows))
        return Commit(*([column[row] for row in kept] for column in self))  # type: ignore[arg-type]


class StreamStore(Protocol):
    def now(self) -> float:
        """Seconds since 1970 on the one clock by which all its workers judge deadlines."""

    async def open_stream(self, cell: str, address: str, record: Record, now: float) -> Opening:
        """Add a stream, in place of an expired one if need be. It keeps its version stored."""

    async def read_headers(self, cell: str, addresses: Sequence[str]) -> list[bytes | None]:
        """For a commit to follow: they may show steps that have not lasted yet."""

    async def read_streams(self, cell: str, addresses: Sequence[str]) -> list[Record | None]:
        """A record may be past its deadline. A damaged one is None, and `fates` tells of it."""

    async def commit_streams(self, cell: str, commit: Commit) -> list[int]:
        """Move the streams whose headers are still as read. Returns the others' positions."""

    async def replace_stream(
        self, cell: str, address: str, before: bytes, record: Record
    ) -> Replacing:
        """If its header is still `before`. Unlike a commit, this may change the version."""

    async def close_stream(self, cell: str, address: str, before: bytes) -> bool:
        """Remove it with all its pieces, if its header is still `before`."""

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        """Addresses in order, with their headers."""

    async def count_streams(self) -> dict[str, int]:
        """Of every cell. One that has expired counts until `expire` removes it."""

    async def fates(self, cell: str, addresses: Sequence[str]) -> list[Fate | None]:
        """Why streams that have no record are gone, where that is known. New damage is logged."""
