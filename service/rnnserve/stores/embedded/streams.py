"""The contract for streams, on the data directory. `journal` says how steps are kept."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from rnnserve.stores.addresses import owner_of
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.embedded import failures
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.stores.embedded.database.stream_file import StreamFile
from rnnserve.stores.embedded.database.tables import EXPIRED, LIVE, Txn, key_of
from rnnserve.stores.embedded.journal.current import NO_STREAM, CurrentStreams
from rnnserve.stores.embedded.journal.journal import Journal, Trail
from rnnserve.stores.embedded.journal.write_back import WriteBack
from rnnserve.stores.embedded.part import PAUSE, EmbeddedPart
from rnnserve.stores.embedded.writer import Writer
from rnnserve.stores.records import PIECES_AT, Header, Record
from rnnserve.stores.streams import Commit, Fate, Opening, Replacing
from rnnserve.support.resources import shares
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem


class EmbeddedStreams(EmbeddedPart):
    def __init__(
        self,
        settings: Settings,
        cells: CellFiles,
        file: StreamFile,
        journal: Journal,
        threads: ThreadPoolExecutor,
    ) -> None:
        super().__init__(settings, cells, file, threads)
        self._key_count = settings.key_count()
        self._journal = journal
        self._current = CurrentStreams(file.tables, journal)
        self._writer = Writer(file.tables, journal)
        self._write_back = WriteBack(file, journal, self._writer)

    async def close(self) -> None:
        await self._write_back.close()
        await self._writer.close()
        await self._journal.close()

    def now(self) -> float:
        return time.time()

    async def open_stream(self, cell: str, address: str, record: Record, now: float) -> Opening:
        key = key_of(cell, address)
        owner = owner_of(address)

        def add(txn: Txn) -> Opening:
            earlier = self._current.record(txn, cell, address)
            if earlier and Header.unpack(earlier.header).deadline > now:
                return "exists"
            if not self._has_version(cell, record):
                return "no_version"
            if self._lack_of_room(txn, owner):
                self._expire_some(now, txn)
                if refusal := self._lack_of_room(txn, owner):
                    return refusal
            if earlier is None and self._tables.status(txn, key) == LIVE:
                report_damage(cell, address)
            self._file.keep_room(txn, self._tables.add(txn, key, record), 1)
            return "opened"

        return await self._write(add)

    async def read_headers(self, cell: str, addresses: Sequence[str]) -> list[bytes | None]:
        try:  # on a step's path, `_refusing` would take too long
            self._journal.catch_up()
            return [trail.header for trail in self._trails(cell, addresses)]
        except failures.ANY as error:
            raise failures.refusal(self._settings.data_dir, error) from None

    async def read_streams(self, cell: str, addresses: Sequence[str]) -> list[Record | None]:
        journal = self._journal
        with self._refusing():
            while True:  # again, if what was read may have been overwritten
                journal.catch_up()
                found = [self._unless_damaged(self._current.record, cell, a) for a in addresses]
                if not journal.has_moved_on():
                    break
            if self._settings.sync:
                trails = filter(None, map(journal.trails_of(cell).get, addresses))
                await journal.flushed(max((trail.last_entry + 1 for trail in trails), default=0))
        return found

    async def commit_streams(self, cell: str, commit: Commit) -> list[int]:
        try:
            conflicts = await self._journal.holding(self._append, cell, commit)
        except failures.ANY as error:
            raise failures.refusal(self._settings.data_dir, error) from None
        self._write_back.start_if_crowded()
        if conflicts is None:
            return await self._write(partial(self._commit_to_database, cell, commit))
        if self._settings.sync:
            try:
                await self._journal.flushed(self._journal.position)
            except OSError as error:
                detail = f"the disk did not confirm this change: {error}"
                raise Problem("outcome_unknown", detail) from None
        return conflicts

    async def replace_stream(
        self, cell: str, address: str, before: bytes, record: Record
    ) -> Replacing:
        def replace(txn: Txn) -> Replacing:
            if self._current.header(txn, cell, address) != before:
                return "changed"
            if not self._has_version(cell, record):
                return "no_version"
            self._file.keep_room(txn, self._tables.add(txn, key_of(cell, address), record), 1)
            return "replaced"

        return await self._write(replace)

    async def close_stream(self, cell: str, address: str, before: bytes) -> bool:
        def close(txn: Txn) -> bool:
            if self._current.header(txn, cell, address) != before:
                return False
            self._tables.remove(txn, key_of(cell, address))
            return True

        return await self._write(close)

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        with self._refusing():
            self._journal.catch_up()
            with self._tables.reading() as txn:
                addresses = self._tables.addresses(txn, cell, after)
                found = ((each, self._current.header(txn, cell, each)) for each in addresses)
                return list(islice(((each, header) for each, header in found if header), limit))

    async def count_streams(self) -> dict[str, int]:
        cells = await self._in_thread(self._cells.recorded_names)
        with self._refusing(), self._tables.reading() as txn:
            return {cell: self._tables.count_of_cell(txn, cell) for cell in cells}

    async def fates(self, cell: str, addresses: Sequence[str]) -> list[Fate | None]:
        unknown: Fate | None = "lost" if self._file.has_loss() else None
        with self._refusing():
            return [await self._fate(cell, address) or unknown for address in addresses]

    async def _expire_streams(self, now: float) -> None:
        while self._is_due(now):
            await self._write(partial(self._expire_some, now))
            await asyncio.sleep(PAUSE)
        await self._in_thread(partial(self._tidy, now))

    async def _look_after_journal(self) -> None:
        with self._refusing():
            await self._write_back.do_chores()

    def _append(self, cell: str, commit: Commit) -> list[int] | None:
        """Returns the conflicts, or None if the journal has no room."""
        trails = self._trails(cell, commit.addresses)
        headers = [trail.header for trail in trails]
        conflicts = []
        if headers != commit.before:
            conflicts = [row for row, each in enumerate(commit.before) if each != headers[row]]
            commit = commit.without(conflicts)
            trails = [trail for row, trail in enumerate(trails) if row not in conflicts]
        if trails and not self._journal.append(cell, trails, commit):
            return None
        return conflicts

    def _commit_to_database(self, cell: str, commit: Commit, txn: Txn) -> list[int]:
        """The slow way, which writes each stream whole."""
        conflicts = []
        size = 0
        for row, (address, before, after, piece) in enumerate(zip(*commit, strict=True)):
            record = self._current.unchecked_record(txn, cell, address)
            if record is None or record.header != before:
                conflicts.append(row)
                continue
            pieces = [*record.pieces[: after[PIECES_AT] - 1], piece] if piece else record.pieces
            size += self._tables.put(txn, key_of(cell, address), Record(after, pieces))
        self._file.keep_room(txn, size, len(commit.addresses))
        return conflicts

    def _trails(self, cell: str, addresses: Sequence[str]) -> list[Trail]:
        try:
            with self._tables.reading() as txn:
                return self._current.trails(txn, cell, addresses)
        except failures.DAMAGED_PAGE:
            trails = [self._unless_damaged(self._current.trail, cell, each) for each in addresses]
            return [trail or NO_STREAM for trail in trails]

    def _unless_damaged[Result](
        self, read: Callable[[Txn, str, str], Result], cell: str, address: str
    ) -> Result | None:
        """In a transaction of its own, since a damaged page ends it."""
        try:
            with self._tables.reading() as txn:
                return read(txn, cell, address)
        except failures.DAMAGED_PAGE:
            return None

    async def _fate(self, cell: str, address: str) -> Fate | None:
        key = key_of(cell, address)

        def remove_if_damaged(txn: Txn) -> int | None:
            is_live = self._tables.status(txn, key) == LIVE
            if is_live and self._current.record(txn, cell, address) is None:
                self._tables.remove_damaged(txn, key, self.now())
            return self._tables.status(txn, key)

        try:
            with self._tables.reading() as txn:
                status = self._tables.status(txn, key)
            if status == LIVE:  # it is damaged, or has been opened meanwhile
                status = await self._writer.write(remove_if_damaged)
        except failures.DAMAGED_PAGE as error:
            failures.report_damaged_page(error)
            return "damaged"
        if status is None or status == LIVE:
            return None
        return "expired" if status == EXPIRED else "damaged"

    def _has_version(self, cell: str, record: Record) -> bool:
        return self._cells.has_version(cell, Header.unpack(record.header).version)

    def _lack_of_room(self, txn: Txn, owner: str) -> Opening | None:
        limit = self._settings.max_streams
        total = self._tables.count(txn)
        wanted = self._tables.count_of_owner(txn, owner) + 1
        if total >= limit:
            return "full"
        if total >= shares.ceiling(limit, self._key_count, wanted):
            return "over_share"
        return None

    def _expire_some(self, now: float, txn: Txn) -> None:
        self._tables.expire_some(txn, now, partial(self._current.header, txn))

    def _is_due(self, now: float) -> bool:
        with self._refusing(), self._tables.reading() as txn:
            return self._tables.is_due(txn, now)

    def _tidy(self, now: float) -> None:
        self._file.forget_dead_readers()
        self._file.forget_loss_before(now - self._settings.stream_ttl)

    async def _write[Result](self, change: Callable[[Txn], Result]) -> Result:
        with self._refusing():
            return await self._writer.write(change)
