"""The half of a store's contract that keeps cells and their versions. See `base`."""

from typing import Any, NamedTuple, Protocol, Self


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


class CellStore(Protocol):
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
