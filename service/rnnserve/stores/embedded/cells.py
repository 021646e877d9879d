"""The contract for cells and their versions, on the data directory.

An open checks that its version's file exists, and a file is discarded, only inside an LMDB write
transaction. That keeps the two from racing. The lock on the cells is always taken first.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from rnnserve.stores.cells import CellRecord
from rnnserve.stores.embedded.database.tables import Txn
from rnnserve.stores.embedded.folders import locked
from rnnserve.stores.embedded.part import PAUSE, EmbeddedPart


class EmbeddedCells(EmbeddedPart):
    _tidied: int | None = None  # the revision that the latest expiry saw
    _retired: Sequence[tuple[str, str]] = ()  # the older versions that streams kept then

    async def revision(self) -> int:
        with self._refusing():
            return self._cells.revision()

    async def create_cell(self, record: CellRecord) -> bool:
        def create() -> bool:
            with locked(self._cells.root):
                if self._cells.exists(record.name):
                    return False
                self._cells.write(record, None)
                return True

        return await self._in_thread(create)

    async def replace_cell(
        self, record: CellRecord, saved: bytes | None, *, same_descriptor: bool = False
    ) -> bool:
        def replace() -> bool:
            with locked(self._cells.root):
                if same_descriptor:
                    earlier = self._cells.read(record.name)
                    if earlier is None or earlier.descriptor != record.descriptor:
                        return False
                self._cells.write(record, saved)
                self._drop_unused_versions([record])
                self._cells.clean(record.name)
                return True

        return await self._in_thread(replace)

    async def read_cell(self, name: str) -> CellRecord | None:
        return self._cells.read(name)

    async def list_cells(self) -> list[CellRecord]:
        return await self._in_thread(self._cells.read_all)

    async def delete_cell(self, name: str) -> bool:
        def delete() -> bool:
            with locked(self._cells.root):
                existed = self._cells.exists(name)
                transactions = self._transactions()
                # The streams go first, so that no crash leaves any for a later cell to inherit.
                while self._cells.exists(name):
                    with next(transactions) as txn:
                        if not self._tables.remove_some(txn, name):
                            self._cells.discard(name)
                self._cells.clean_root()
                return existed

        return await self._in_thread(delete)

    async def read_version(self, name: str, version: str) -> bytes | None:
        return await self._in_thread(partial(self._cells.read_weights, name, version))

    async def list_versions(self, name: str) -> list[str]:
        return self._cells.versions(name)

    async def list_all_versions(self) -> dict[str, list[str]]:
        cells = self._cells
        return await self._in_thread(lambda: {name: cells.versions(name) for name in cells.names()})

    def _tidy_cells(self) -> None:
        revision = self._cells.revision()
        if revision == self._tidied and all(self._is_used(*each) for each in self._retired):
            return
        with locked(self._cells.root):
            self._retired = self._drop_unused_versions(self._cells.read_all())
            self._cells.clean_root()
            for name in self._cells.names():
                self._cells.clean(name)
        self._tidied = revision

    def _is_used(self, cell: str, version: str) -> bool:
        with self._tables.reading() as txn:
            return self._tables.is_used(txn, cell, version)

    def _drop_unused_versions(self, cells: list[CellRecord]) -> list[tuple[str, str]]:
        """Returns the older versions that stay."""
        kept = []
        transactions = self._transactions()
        for cell in cells:
            for version in set(self._cells.versions(cell.name)) - {cell.version}:
                if not self._is_used(cell.name, version):  # which takes no lock
                    with next(transactions) as txn:
                        if not self._tables.is_used(txn, cell.name, version):
                            self._cells.discard_version(cell.name, version)
                            continue
                kept.append((cell.name, version))
        return kept

    def _transactions(self) -> Iterator[Txn]:
        """Those of a long job in a thread, with a pause between them."""
        while True:
            yield self._tables.writing()
            time.sleep(PAUSE)
