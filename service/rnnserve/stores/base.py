"""What every store does. Each call is atomic for all the workers that share the store.

A call that returns has lasted. One that cannot raises `storage_full` or `store_unavailable`, and
has changed nothing, or `outcome_unknown` if the store went away before it had answered.
A full store can still close, expire and delete.

A stream is a record, whose header `records` describes. A store gives a record back as it was
given, or not at all: it finds damage by checksums of its own, and the stream is then gone.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

from rnnserve.wire.problems import Problem

REMEMBER_EXPIRED = 3600.0  # seconds for which an expired stream is told from an unknown one
REMEMBER_DAMAGED = 86_400.0  # the same, for a damaged one

# "lost" is said of every unknown id, for a while after the store lost streams that it cannot name.
Fate = Literal["expired", "damaged", "lost"]
# "over_share": what is left of `max_streams` is held back for other keys than the record's owner.
Opening = Literal["opened", "exists", "no_version", "full", "over_share"]


class StandbyStore(Problem):
    """The store's address leads to a read-only copy. Unlike an outage, that may never end."""


class CellRecord(NamedTuple):
    name: str
    descriptor: str  # JSON
    version: str | None = None  # None before it has weights
    file_versions: tuple[str, ...] = ()  # that came from the command line, with the latest last

    def fields(self) -> dict[str, Any]:
        """As they are stored. Replicas of the first release must be able to read them."""
        return {
            "name": self.name,
            "descriptor": self.descriptor,
            "version": self.version,
            "file_version": " ".join(self.file_versions) or None,
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        file_versions = tuple((fields["file_version"] or "").split())
        return cls(fields["name"], fields["descriptor"], fields["version"], file_versions)


class Store(Protocol):
    def now(self) -> float:
        """Seconds since 1970 on the one clock by which all its workers judge deadlines."""

    async def revision(self) -> int:
        """Differs once a call that adds or removes a cell or a version has returned.

        A worker that dies in such a call may leave its change untold, so requests list afresh.
        """

    async def create_cell(self, record: CellRecord) -> bool:
        """False if the name is taken."""

    async def replace_cell(
        self, record: CellRecord, saved: bytes | None, *, same_descriptor: bool = False
    ) -> bool:
        """Keep the saved cell as `record.version`, make it current, and drop unused versions.

        With `same_descriptor`, do nothing and return False unless the cell has that descriptor.
        """

    async def read_cell(self, name: str) -> CellRecord | None: ...

    async def list_cells(self) -> list[CellRecord]:
        """In the order of their names."""

    async def delete_cell(self, name: str) -> bool:
        """Remove it with its versions and streams. False if there is none."""

    async def read_version(self, name: str, version: str) -> bytes | None: ...

    async def list_versions(self, name: str) -> list[str]: ...

    async def list_all_versions(self) -> dict[str, list[str]]:
        """`list_versions` of every cell."""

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

    async def expire(self, now: float) -> None:
        """Remove expired streams, and the versions that are neither current nor in use."""
