"""The store of one machine: cells as files, and streams in LMDB, shared by its workers.

An open checks that its version's file exists, and a file is discarded, only inside an LMDB write
transaction. That keeps the two from racing. The lock on the cells is always taken first.
"""

import asyncio
import errno
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

import lmdb

from rnnserve.stores import records
from rnnserve.stores.base import CellRecord, Fate, Opening, Store
from rnnserve.stores.embedded.cell_files import CellFiles, locked
from rnnserve.stores.embedded.stream_file import StreamFile
from rnnserve.stores.embedded.stream_tables import StreamTables, Txn
from rnnserve.support.problems import Problem
from rnnserve.support.settings import MIB, Settings

Result = TypeVar("Result")

# Between a long job's transactions. LMDB's lock is not fair: retaken at once, it starves the steps.
PAUSE = 0.001  # seconds; uvloop's timers know no less


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Store]:
    folder = settings.data_dir
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            cells = CellFiles(folder / "cells")
            streams = folder / f"streams-v{records.FORMAT}"
            file = StreamFile(streams, sync=settings.sync, max_bytes=settings.max_store_bytes)
            stack.callback(file.close)
            tables = StreamTables(file.env)
        except (OSError, lmdb.Error) as error:
            detail = f"the data directory {folder} cannot be used: {error}"
            raise Problem("store_unavailable", detail) from None
        threads = stack.enter_context(ThreadPoolExecutor(thread_name_prefix="rnnserve-store"))
        yield EmbeddedStore(settings, cells, file, tables, threads)


class EmbeddedStore:
    def __init__(
        self,
        settings: Settings,
        cells: CellFiles,
        file: StreamFile,
        tables: StreamTables,
        threads: ThreadPoolExecutor,
    ) -> None:
        self._settings, self._threads = settings, threads
        self._cells, self._file, self._tables = cells, file, tables
        self._tidied: int | None = None  # the revision that the latest sweep saw
        self._retired: list[tuple[str, str]] = []  # the older versions that streams kept then

    def now(self) -> float:
        return time.time()

    async def revision(self) -> int:
        return self._attempt(self._cells.revision)

    async def create_cell(self, record: CellRecord) -> bool:
        def create() -> bool:
            with locked(self._cells.root):
                if is_free := not self._cells.exists(record.name):
                    self._cells.write(record, None)
                return is_free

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
                existed, turns = self._cells.exists(name), self._turns()
                # The streams go first, so that no crash leaves any for a later cell to inherit.
                while self._cells.exists(name):
                    with next(turns) as txn:
                        if not self._tables.remove_some(txn, name):
                            self._cells.discard(name)
                self._cells.clean_root()
                return existed

        return await self._in_thread(delete)

    async def read_version(self, name: str, version: str) -> bytes | None:
        return await self._in_thread(self._cells.read_weights, name, version)

    async def list_versions(self, name: str) -> list[str]:
        return self._cells.versions(name)

    async def list_all_versions(self) -> dict[str, list[str]]:
        cells = self._cells
        return await self._in_thread(lambda: {name: cells.versions(name) for name in cells.names()})

    async def open_stream(self, cell: str, id: str, record: bytes, now: float) -> Opening:
        def add() -> Opening:
            tables, limit = self._tables, self._settings.max_streams
            with tables.writing() as txn:
                if tables.is_live(txn, cell, id, now):
                    return "exists"
                if not self._cells.weights_path(cell, records.header(record).version).exists():
                    return "no_version"
                if tables.count(txn) >= limit:
                    tables.expire_some(txn, now)
                    if tables.count(txn) >= limit:
                        return "full"
                tables.add(txn, cell, id, record)
                return "opened"

        return await self._write(add)

    async def read_streams(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        return self._tables.read(cell, ids)

    async def commit_streams(
        self, cell: str, ids: Sequence[str], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        return await self._write(self._tables.commit, cell, ids, before, after)

    async def close_stream(self, cell: str, id: str, before: bytes) -> bool:
        return await self._write(self._tables.close, cell, id, before)

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        return self._tables.headers(cell, after, limit)

    async def count_streams(self) -> dict[str, int]:
        return self._tables.counts(await self._in_thread(self._cells.recorded_names))

    async def fates(self, cell: str, ids: Sequence[str]) -> list[Fate | None]:
        # Which streams a lost file held is lost with it.
        otherwise: Fate | None = "lost" if self._file.has_loss() else None
        return ["expired" if each else otherwise for each in self._tables.have_expired(cell, ids)]

    async def expire(self, now: float) -> None:
        def expire() -> None:
            with self._tables.writing() as txn:
                self._tables.expire_some(txn, now)

        def tidy() -> None:
            self._file.env.reader_check()  # a killed reader would pin old pages for ever
            self._file.forget_loss_before(now - self._settings.stream_ttl)
            revision = self._cells.revision()
            if revision != self._tidied or not self._tables.are_all_used(self._retired):
                with locked(self._cells.root):
                    self._retired = self._drop_unused_versions(self._cells.read_all())
                    self._cells.clean_root()
                    for name in self._cells.names():
                        self._cells.clean(name)
                self._tidied = revision

        while self._tables.is_due(now):
            await self._write(expire)
            await asyncio.sleep(PAUSE)
        await self._in_thread(tidy)

    def _drop_unused_versions(self, cells: list[CellRecord]) -> list[tuple[str, str]]:
        """Returns the older versions that stay."""
        kept, turns = [], self._turns()
        for cell in cells:
            for version in set(self._cells.versions(cell.name)) - {cell.version}:
                if not self._tables.are_all_used([(cell.name, version)]):  # which takes no lock
                    with next(turns) as txn:
                        if not self._tables.is_used(txn, cell.name, version):
                            self._cells.discard_version(cell.name, version)
                            continue
                kept.append((cell.name, version))
        return kept

    def _turns(self) -> Iterator[Txn]:
        """The transactions of a long job in a thread."""
        while True:
            yield self._tables.writing()
            time.sleep(PAUSE)

    async def _write(self, change: Callable[..., Result], *args: Any) -> Result:
        """A change to streams takes microseconds, unless it waits for the disk."""
        if self._file.sync:
            return await self._in_thread(change, *args)
        return self._attempt(change, *args)

    async def _in_thread(self, job: Callable[..., Result], *args: Any) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._attempt, job, *args)

    def _attempt(self, job: Callable[..., Result], *args: Any) -> Result:
        try:
            return job(*args)
        except lmdb.MapFullError:
            cause = "the streams have reached max_store_bytes"
        except (OSError, lmdb.Error) as error:
            code = error.errno if isinstance(error, OSError) else error.code
            # LMDB reports a write that the disk cut short as an I/O error.
            free = shutil.disk_usage(self._settings.data_dir).free
            if code not in (errno.ENOSPC, errno.EDQUOT) and free > MIB:
                raise Problem("store_unavailable", f"the store failed: {error}") from None
            cause = "the server's disk is full"
        raise Problem("storage_full", f"{cause}, so this change was not made")
