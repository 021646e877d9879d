"""Makes room in the journal, by writing the streams that need its oldest part to the database."""

import asyncio
import logging
import time
from functools import partial

import lmdb

from rnnserve.stores.embedded.database.stream_file import StreamFile
from rnnserve.stores.embedded.database.tables import CHUNK, Txn, key_of
from rnnserve.stores.embedded.journal.current import CurrentStreams
from rnnserve.stores.embedded.journal.journal import Journal
from rnnserve.stores.embedded.journal.ring import END, FREE, START
from rnnserve.stores.embedded.part import PAUSE
from rnnserve.stores.embedded.writer import Writer
from rnnserve.support.settings import MIB

log = logging.getLogger(__name__)

IDLE_SECONDS = 30.0  # without a step, after which the journal is emptied

_PARTS = 8  # of the journal, of which the oldest is given up at a time
_BYTES_PER_TRANSACTION = 4 * MIB  # steps wait meanwhile
_REST_SECONDS = 2.0  # after a failure


class WriteBack:
    def __init__(self, file: StreamFile, journal: Journal, writer: Writer) -> None:
        self._file = file
        self._journal = journal
        self._ring = journal.ring
        self._current = CurrentStreams(file.tables, journal)
        self._writer = writer
        self._task: asyncio.Task[None] | None = None
        self._resting_until = 0.0
        self._idle_at = 0  # the journal's position
        self._idle_since = time.monotonic()

    def start_if_crowded(self) -> None:
        if self._task or not self._journal.is_crowded() or time.monotonic() < self._resting_until:
            return
        self._task = asyncio.create_task(self._make_room())

    async def do_chores(self) -> None:
        """Flush what `--no-sync` has left, and empty a journal that nobody writes to."""
        journal = self._journal
        journal.catch_up()
        if journal.position != self._idle_at:
            self._idle_at = journal.position
            self._idle_since = time.monotonic()
            await journal.flushed(journal.position)
            await asyncio.to_thread(self._ring.flush_marks)
        elif time.monotonic() >= self._idle_since + IDLE_SECONDS:
            await self.empty()

    async def close(self) -> None:
        if self._task:
            await self._task
        try:
            await self._journal.flushed(self._journal.position)
            await self.empty()
        except (OSError, lmdb.Error) as error:
            log.warning("the latest steps stay in %s: %s", self._ring.path, error)

    async def empty(self) -> None:
        if not self._ring.file_size():
            return
        journal = self._journal
        journal.catch_up()
        await self._give_up_before(journal.position)

        def unless_a_step_has_come(_: Txn) -> None:
            if journal.start == journal.position == self._ring.marks[END]:
                self._ring.empty()

        await self._writer.write(unless_a_step_has_come)  # which holds the journal

    async def _make_room(self) -> None:
        journal = self._journal
        try:
            while journal.is_crowded():
                in_use = journal.position - journal.start
                await self._give_up_before(journal.start + -(-in_use // _PARTS))
        except (OSError, lmdb.Error) as error:
            log.warning("no room can be made in %s: %s", self._ring.path, error)
            self._resting_until = time.monotonic() + _REST_SECONDS
        finally:
            self._task = None

    async def _give_up_before(self, position: int) -> None:
        journal = self._journal
        waiting = [
            (cell, address)
            for cell, address, trail in journal.all_trails()
            if trail.first_entry < position
        ]
        while waiting:
            count = await self._writer.write(partial(self._write_some, waiting[:CHUNK], position))
            del waiting[:count]
            await asyncio.sleep(PAUSE)

        firsts = (trail.first_entry for _, _, trail in journal.all_trails())
        start = min((first for first in firsts if first >= position), default=journal.position)
        await journal.flushed(journal.position)  # the checkpoints that replace what is given up
        async with journal:
            self._ring.advance(START, start)
        await asyncio.to_thread(self._ring.flush_marks)
        async with journal:
            self._ring.advance(FREE, start)

    def _write_some(self, streams: list[tuple[str, str]], position: int, txn: Txn) -> int:
        """Returns how many of them it has dealt with."""
        tables = self._file.tables
        count = 0
        size = 0
        for cell, address in streams:
            count += 1
            trail = self._current.trail(txn, cell, address)
            # It may have been closed, or written back, or have a later checkpoint by now.
            if trail is None or trail.is_empty() or trail.first_entry >= position:
                continue
            key = key_of(cell, address)
            record = self._current.unchecked_record(txn, cell, address)
            if record is None:
                tables.remove_damaged(txn, key, time.time())
            else:
                size += tables.put(txn, key, record)
            if size >= _BYTES_PER_TRANSACTION:
                break
        if size:
            self._file.keep_room(txn, size, count)
        return count
