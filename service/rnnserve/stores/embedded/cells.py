"""The contract for cells and their versions, on the data directory.

An open checks that its version's file exists, and a file is discarded, only inside an LMDB write
transaction. That keeps the two from racing. The lock on the cells is always taken first.
"""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from rnnserve.stores.cells import CellRecord, History, Inventory, VersionKey
from rnnserve.stores.embedded.database.tables import Txn
from rnnserve.stores.embedded.folders import locked
from rnnserve.stores.embedded.part import PAUSE, EmbeddedPart
from rnnserve.wire.problems import Problem


class EmbeddedCells(EmbeddedPart):
    _tidied: int | None = None  # the revision that the latest expiry saw
    _retired: Sequence[VersionKey] = ()  # the versions that only streams kept then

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
        self,
        record: CellRecord,
        saved: bytes | None,
        history: History = (),
        *,
        expected: Inventory | None = None,
    ) -> bool:
        name = record.name

        def replace() -> bool:
            with locked(self._cells.root):
                if expected and not self._is_unchanged(expected):
                    return False
                if record.version and not (saved or self._cells.has_version(name, record.version)):
                    return False
                self._cells.write(record, saved, history)
                self._drop_unless_used(self._forgotten(record, history))
                self._cells.clean(name)
                return True

        return await self._in_thread(replace)

    async def drop_spares(self, versions: Sequence[VersionKey]) -> None:
        def drop() -> None:
            with locked(self._cells.root):
                for name, version in versions:
                    found = self._cells.read(name)
                    if found and found[0].version != version:
                        if self._cells.has_version(name, version):
                            self._drop_unless_used([(name, version)])
                        self._cells.clean(name)

        await self._in_thread(drop)

    async def read_cell(self, name: str) -> CellRecord | None:
        found = self._cells.read(name)
        return found[0] if found else None

    async def list_cells(self) -> list[CellRecord]:
        return [record for record, _ in await self._in_thread(self._cells.read_all)]

    async def read_inventory(self, name: str) -> Inventory | None:
        found = self._cells.read(name)
        with self._refusing():
            return self._inventory(*found) if found else None

    async def list_inventories(self) -> list[Inventory]:
        return await self._in_thread(
            lambda: [self._inventory(*found) for found in self._cells.read_all()]
        )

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

    async def are_in_use(self, versions: Sequence[VersionKey]) -> list[bool]:
        with self._refusing():
            return [self._is_used(*each) for each in versions]

    def _inventory(self, record: CellRecord, history: History) -> Inventory:
        versions = self._cells.versions(record.name)
        in_use = {version for version in versions if self._is_used(record.name, version)}
        return Inventory(record, history, versions, in_use)

    def _is_unchanged(self, expected: Inventory) -> bool:
        try:
            found = self._cells.read(expected.record.name)
        except Problem:  # the record is damaged
            found = None
        return expected.is_absent if found is None else found == (expected.record, expected.history)

    def _tidy_cells(self) -> None:
        revision = self._cells.revision()
        if revision == self._tidied and all(self._is_used(*each) for each in self._retired):
            return
        with locked(self._cells.root):
            forgotten = [key for cell in self._cells.read_all() for key in self._forgotten(*cell)]
            self._retired = self._drop_unless_used(forgotten)
            self._cells.clean_root()
            for name in self._cells.names():
                self._cells.clean(name)
        self._tidied = revision

    def _is_used(self, cell: str, version: str) -> bool:
        with self._tables.reading() as txn:
            return self._tables.is_used(txn, cell, version)

    def _forgotten(self, record: CellRecord, history: History) -> list[VersionKey]:
        """The stored versions that are neither current nor in the history."""
        named = {record.version, *(entry.version for entry in history)}
        stored = self._cells.versions(record.name)
        return [(record.name, version) for version in stored if version not in named]

    def _drop_unless_used(self, versions: list[VersionKey]) -> list[VersionKey]:
        """Returns those that stay."""
        kept = []
        transactions = self._transactions()
        for name, version in versions:
            if not self._is_used(name, version):  # which takes no lock
                with next(transactions) as txn:
                    if not self._tables.is_used(txn, name, version):
                        self._cells.discard_version(name, version)
                        continue
            kept.append((name, version))
        return kept

    def _transactions(self) -> Iterator[Txn]:
        """Those of a long job in a thread, with a pause between them."""
        while True:
            yield self._tables.writing()
            time.sleep(PAUSE)
