"""The contract for streams, on the data directory."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rnnserve.stores import records
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.embedded import failures
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.stores.embedded.database.stream_file import StreamFile
from rnnserve.stores.embedded.database.tables import Txn, key_of
from rnnserve.stores.embedded.database.writer import Writer
from rnnserve.stores.embedded.part import PAUSE, EmbeddedPart, Result
from rnnserve.stores.streams import Fate, Opening
from rnnserve.support.resources import shares
from rnnserve.support.settings import Settings


class EmbeddedStreams(EmbeddedPart):
    def __init__(
        self,
        settings: Settings,
        cells: CellFiles,
        file: StreamFile,
        writer: Writer,
        threads: ThreadPoolExecutor,
    ) -> None:
        super().__init__(settings, cells, file, threads)
        self._key_count = settings.key_count()
        self._writer = writer

    def now(self) -> float:
        return time.time()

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

    async def _expire_streams(self, now: float) -> None:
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

    async def _write(
        self, change: Callable[[Txn], Result], records: Sequence[bytes] = ()
    ) -> Result:
        with self._refusing():
            return await self._writer.write(change, records)
