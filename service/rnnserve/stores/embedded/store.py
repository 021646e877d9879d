"""The store's contract, on the data directory.

An open checks that its version's file exists, and a file is discarded, only inside an LMDB write
transaction. That keeps the two from racing. The lock on the cells is always taken first.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import TypeVar

from rnnserve.stores import records
from rnnserve.stores.base import CellRecord, Fate, Opening, Store
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.embedded import failures
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.stores.embedded.folders import Presence, locked, make_folder
from rnnserve.stores.embedded.stream_file import StreamFile, open_streams
from rnnserve.stores.embedded.tables import Txn, key_of
from rnnserve.stores.embedded.writer import Writer
from rnnserve.support.resources import shares
from rnnserve.support.settings import Settings

Result = TypeVar("Result")

# Between a long job's transactions. LMDB's lock is not fair: retaken at once, it starves the steps.
PAUSE = 0.001  # seconds; uvloop's timers know no less


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Store]:
    with ExitStack() as stack:
        with failures.refusing_at_start(settings.data_dir):
            make_folder(settings.data_dir)
            cells = CellFiles(settings.data_dir / "cells")
            file = stack.enter_context(open_streams(settings))
        writer = stack.enter_context(closing(Writer(file)))
        threads = stack.enter_context(ThreadPoolExecutor(thread_name_prefix="rnnserve-store"))
        yield EmbeddedStore(settings, cells, file, writer, threads)


@contextmanager
def starting_server(settings: Settings, lifetime: ExitStack) -> Iterator[bool]:
    """Says whether other servers use the data directory. Those that start meanwhile wait."""
    with ExitStack() as start:
        with failures.refusing_at_start(settings.data_dir):
            make_folder(settings.data_dir)
            start.enter_context(locked(settings.data_dir))
            presence = lifetime.enter_context(closing(Presence(settings.data_dir / "servers")))
        yield not presence.is_alone()


class EmbeddedStore:
    def __init__(
        self,
        settings: Settings,
        cells: CellFiles,
        file: StreamFile,
        writer: Writer,
        threads: ThreadPoolExecutor,
    ) -> None:
        self._settings = settings
        self._key_count = settings.key_count()
        self._refusing = partial(failures.refusing, settings.data_dir)
        self._cells = cells
        self._file = file
        self._tables = file.tables
        self._writer = writer
        self._threads = threads
        self._tidied: int | None = None  # the revision that the latest expiry saw
        self._retired: list[tuple[str, str]] = []  # the older versions that streams kept then

    def now(self) -> float:
        return time.time()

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

    async def open_stream(self, cell: str, id: str, record: bytes, now: float) -> Opening:
        key = key_of(cell, id)
        header = records.header(record)

        def add(txn: Txn) -> Opening:
            if self._tables.is_live(txn, key, now):
                return "exists"
            if not self._cells.weights_path(cell, header.version).exists():
                return "no_version"
            if self._lack_of_room(txn, header.owner):
                self._tables.expire_some(txn, now)
                if refusal := self._lack_of_room(txn, header.owner):
                    return refusal
            if self._tables.is_newly_damaged(txn, key):
                report_damage(cell, id)
            self._tables.add(txn, key, record)
            return "opened"

        return await self._write(add, [record])

    async def read_streams(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        keys = [key_of(cell, id) for id in ids]
        with self._refusing():
            try:
                with self._tables.reading() as txn:
                    return self._tables.read(txn, keys)
            except failures.DAMAGED_PAGE:
                return [self._read_if_intact(key) for key in keys]

    async def commit_streams(
        self, cell: str, ids: Sequence[str], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        keys = [key_of(cell, id) for id in ids]
        return await self._write(lambda txn: self._tables.replace(txn, keys, before, after), after)

    async def close_stream(self, cell: str, id: str, before: bytes) -> bool:
        return await self._write(lambda txn: self._tables.close(txn, key_of(cell, id), before))

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        with self._refusing(), self._tables.reading() as txn:
            return self._tables.headers(txn, cell, after, limit)

    async def count_streams(self) -> dict[str, int]:
        cells = await self._in_thread(self._cells.recorded_names)
        with self._refusing(), self._tables.reading() as txn:
            return {cell: self._tables.count_of_cell(txn, cell) for cell in cells}

    async def fates(self, cell: str, ids: Sequence[str]) -> list[Fate | None]:
        unknown: Fate | None = "lost" if self._file.has_loss() else None
        with self._refusing():
            return [await self._fate(key_of(cell, id)) or unknown for id in ids]

    async def expire(self, now: float) -> None:
        while self._is_due(now):
            await self._write(lambda txn: self._tables.expire_some(txn, now))
            await asyncio.sleep(PAUSE)
        await self._in_thread(partial(self._tidy, now))

    def _lack_of_room(self, txn: Txn, owner: str) -> Opening | None:
        limit = self._settings.max_streams
        total = self._tables.count(txn)
        wanted = self._tables.count_of_owner(txn, owner) + 1
        if total >= limit:
            return "full"
        if total >= shares.ceiling(limit, self._key_count, wanted):
            return "over_share"
        return None

    def _read_if_intact(self, key: bytes) -> bytes | None:
        try:
            with self._tables.reading() as txn:
                return self._tables.read(txn, [key])[0]
        except failures.DAMAGED_PAGE:
            return None

    async def _fate(self, key: bytes) -> Fate | None:
        def remove(txn: Txn) -> None:
            if self._tables.is_newly_damaged(txn, key):  # unless it was opened anew meanwhile
                self._tables.remove_damaged(txn, key, self.now())

        try:
            with self._tables.reading() as txn:
                fate = self._tables.fate(txn, key)
                is_news = fate == "damaged" and self._tables.is_newly_damaged(txn, key)
        except failures.DAMAGED_PAGE as error:
            failures.report_damaged_page(error)
            return "damaged"
        if is_news:
            await self._writer.write(remove)
        return fate

    def _is_due(self, now: float) -> bool:
        with self._refusing(), self._tables.reading() as txn:
            return self._tables.is_due(txn, now)

    def _tidy(self, now: float) -> None:
        self._file.forget_dead_readers()
        self._file.forget_loss_before(now - self._settings.stream_ttl)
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

    async def _write(
        self, change: Callable[[Txn], Result], records: Sequence[bytes] = ()
    ) -> Result:
        with self._refusing():
            return await self._writer.write(change, records)

    async def _in_thread(self, job: Callable[[], Result]) -> Result:
        with self._refusing():
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
