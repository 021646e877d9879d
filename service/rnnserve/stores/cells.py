"""The half of a store's contract that keeps cells and their versions. See `base`.

A version stays stored while it is current, has streams, or is in the cell's history.
One that only the history keeps is a *spare*.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self

VersionKey = tuple[str, str]  # a cell's name and one of its versions


class CellRecord(NamedTuple):
    name: str
    descriptor: str  # JSON, of the current version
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


class HistoryEntry(NamedTuple):
    """How one version came. The first release did not note that."""

    version: str
    weight_bytes: int  # in float32
    held_bytes: int  # about what a worker needs to keep it loaded
    created_at: float | None = None  # seconds since 1970
    key: str | None = None  # the name of the key that uploaded it
    file: str | None = None  # the name of the file that it was served from
    rolled_back: bool = False


History = tuple[HistoryEntry, ...]  # with the latest last


def history_fields(history: History) -> list[dict[str, Any]]:
    return [entry._asdict() for entry in history]


def history_from_fields(entries: list[dict[str, Any]]) -> History:
    return tuple(HistoryEntry(**fields) for fields in entries)


class Inventory(NamedTuple):
    """All that a store has of one cell."""

    record: CellRecord
    history: History  # it may name versions that have been dropped, and lack the current one
    versions: list[str]  # those that are stored, sorted
    in_use: set[str]  # those that have streams

    @classmethod
    def absent(cls, name: str) -> Self:
        """Stands for a cell that does not exist, or whose record is damaged."""
        return cls(CellRecord(name, descriptor=""), (), [], set())

    @property
    def is_absent(self) -> bool:
        return not self.record.descriptor

    def role_of(self, version: str) -> Literal["current", "in_use", "spare"]:
        if version == self.record.version:
            return "current"
        return "in_use" if version in self.in_use else "spare"


class CellStore(Protocol):
    async def revision(self) -> int:
        """Differs once a call that adds or removes a cell or a version has returned.

        A worker that dies in such a call may leave its change untold, so requests list afresh.
        """

    async def create_cell(self, record: CellRecord) -> bool:
        """False if the name is taken."""

    async def replace_cell(
        self,
        record: CellRecord,
        saved: bytes | None,
        history: History = (),
        *,
        expected: Inventory | None = None,
    ) -> bool:
        """Keep the saved model as `record.version`, make it current, and drop what nothing keeps.

        Without `saved`, that version must be stored already. With `expected`, the cell must still
        have that record and history. Otherwise this does nothing and returns False.
        """

    async def drop_spares(self, versions: Sequence[VersionKey]) -> None:
        """Remove those that are still neither current nor in use. A full store can do this."""

    async def read_cell(self, name: str) -> CellRecord | None: ...

    async def list_cells(self) -> list[CellRecord]:
        """In the order of their names."""

    async def read_inventory(self, name: str) -> Inventory | None: ...

    async def list_inventories(self) -> list[Inventory]:
        """In the order of their names."""

    async def delete_cell(self, name: str) -> bool:
        """Remove it with its versions and streams. False if there is none."""

    async def read_version(self, name: str, version: str) -> bytes | None: ...

    async def are_in_use(self, versions: Sequence[VersionKey]) -> list[bool]:
        """Whether each has streams. It is cheap enough to ask every few seconds."""
