"""One worker's view of the journal: where each stream's latest steps are."""

import asyncio
import errno
import logging
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from rnnserve.stores.embedded.journal import entries
from rnnserve.stores.embedded.journal.entries import JournalEntry
from rnnserve.stores.embedded.journal.flusher import Flusher
from rnnserve.stores.embedded.journal.ring import CAPACITY, END, FREE, START, Ring
from rnnserve.stores.records import PIECES_AT
from rnnserve.stores.streams import Commit

log = logging.getLogger(__name__)


MOST_TRAILS = 50_000  # of about 600 bytes each, in every worker

# A piece's position and size. As objects, these would take ten times the memory, and slow a step.
PLACE = struct.Struct("<QQ")


class Trail(msgspec.Struct, gc=False):
    """A stream's steps in the journal. They count only while its record has this generation."""

    generation: int
    header: bytes | None  # the latest. None if it is damaged
    places: bytes = b""  # a `PLACE` for each piece since the checkpoint
    first_entry: int = 0  # the position of the first that it needs
    last_entry: int = 0
    checked_at: int = -1  # the database's commit at which the generation was last compared

    def is_empty(self) -> bool:
        return not self.last_entry  # positions begin at the second round


class Journal:
    """Only the event loop changes it. `async with journal` excludes every other writer."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.position = 0  # up to which this worker has followed it
        self.start = 0  # as this worker last saw it
        self._marks = ring.marks
        self._trails: dict[str, dict[str, Trail]] = {}  # by cell and address
        self._trail_count = 0
        self._turn = asyncio.Lock()
        self._locker = ThreadPoolExecutor(1, "rnnserve-journal")
        self._flusher = Flusher(ring, self._write_unflushed_again)
        self.flushed = self._flusher.flushed

    async def close(self) -> None:
        await self._flusher.close()
        self._locker.shutdown()

    async def __aenter__(self) -> None:
        await self._turn.acquire()
        if not self.ring.lock(wait=False):
            loop = asyncio.get_running_loop()
            locking = loop.run_in_executor(self._locker, lambda: self.ring.lock(wait=True))
            try:
                await asyncio.shield(locking)
            except BaseException:
                locking.add_done_callback(lambda _: self._unlock())
                raise
        try:
            self.catch_up()
        except BaseException:
            self._unlock()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._unlock()

    async def holding[Result](self, change: Callable[..., Result], *arguments: object) -> Result:
        """As within `async with journal`, but in a fraction of its time where nobody holds it."""
        if self._turn.locked() or not self.ring.lock(wait=False):
            async with self:
                return change(*arguments)
        try:
            self.catch_up()
            return change(*arguments)
        finally:
            self.ring.unlock()

    def _unlock(self) -> None:
        self.ring.unlock()
        self._turn.release()

    def trails_of(self, cell: str) -> Mapping[str, Trail]:
        return self._trails.get(cell, {})

    def all_trails(self) -> Iterator[tuple[str, str, Trail]]:
        for cell, trails in self._trails.items():
            for address, trail in trails.items():
                yield cell, address, trail

    def is_crowded(self) -> bool:
        in_use = self.position - self._marks[FREE]
        return 4 * in_use > 3 * self._marks[CAPACITY] or self._trail_count > MOST_TRAILS

    def has_moved_on(self) -> bool:
        """Whether entries were given up since `catch_up`. They may have been overwritten."""
        return self._marks[START] != self.start

    def catch_up(self) -> None:
        """Take in what other workers have done."""
        while self._marks[START] != self.start or self.position < self._marks[END]:
            if self.has_moved_on():
                self._forget_before(self._marks[START])
                continue
            entry = entries.read(self.ring, self.position)
            if self.has_moved_on():
                continue
            if entry:
                self._take_in(entry)
            else:
                log.error("%s is damaged: streams may have lost their latest steps", self.ring.path)
                self.position = entries.next_readable(self.ring, self.position, self._marks[END])

    def append(self, cell: str, trails: Sequence[Trail], commit: Commit) -> bool:
        """With the journal held. False if there is no room."""
        generations = [trail.generation for trail in trails]
        entry, data = entries.encode(self.ring, self.position, cell, generations, commit)
        if entry.end > self._marks[FREE] + self._marks[CAPACITY]:
            return False
        try:
            self.ring.write(entry.start, data)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return False
            raise
        self._marks[END] = entry.end
        self._take_in(entry)
        return True

    async def _write_unflushed_again(self) -> None:
        async with self:
            self.ring.write_unflushed_again()

    def _take_in(self, entry: JournalEntry) -> None:
        trails = self._trails.setdefault(entry.cell, {})
        count_before = len(trails)
        start = entry.start
        at = entry.pieces_start
        headers: Sequence[bytes | None] = entry.headers or [None] * len(entry.sizes)
        columns = entry.addresses, entry.generations, headers, entry.sizes
        for address, generation, header, size in zip(*columns, strict=True):
            trail = trails.get(address)
            if trail is None or trail.generation != generation:
                trail = trails[address] = Trail(generation, header, first_entry=start)
            trail.header = header
            trail.last_entry = start
            if size and header and header[PIECES_AT] == 1:  # a checkpoint
                trail.first_entry = start
                trail.places = PLACE.pack(at, size)
            elif size:
                trail.places += PLACE.pack(at, size)
            at += size
        self._trail_count += len(trails) - count_before
        self.position = entry.end

    def _forget_before(self, start: int) -> None:
        kept: dict[str, dict[str, Trail]] = {}
        for cell, address, trail in self.all_trails():
            if trail.first_entry >= start:
                kept.setdefault(cell, {})[address] = trail
        self._trails = kept
        self._trail_count = sum(map(len, kept.values()))
        self.start = start
        self.position = max(self.position, start)
