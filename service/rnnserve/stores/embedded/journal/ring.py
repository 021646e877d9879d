"""The journal's file, which is written round and round, and the marks that say what it holds.

A position counts bytes and never goes back. It lies in the file at its remainder by the capacity.
The marks are positions, in a small file that all workers map:

    FREE <= START <= FLUSHED <= END
"""

import fcntl
import mmap
import os
import sys
from pathlib import Path

from rnncell.model.weights.files import flush, write_atomically

FREE = 0  # what lies before it may be overwritten, since a START this late is on the disk
START = 1  # of the entries that are still needed
FLUSHED = 2  # what lies before it is on the disk
END = 3  # of the entries that are complete
CAPACITY = 4  # in bytes
RUN = 5  # a random number, which is new after each recovery
_MARKS_SIZE = 6 * 8

# Linux caches a long write in large pages, and a later, short write dirties all of such a page.
_MOST_BYTES_PER_WRITE = 32 * 1024


def flush_data(descriptor: int) -> None:
    if sys.platform == "darwin":
        os.fsync(descriptor)
    else:
        os.fdatasync(descriptor)


class Ring:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal"
        marks_path = folder / "journal-marks"
        if not marks_path.exists() or marks_path.stat().st_size != _MARKS_SIZE:
            write_atomically(marks_path, bytes(_MARKS_SIZE))
        if not self.path.exists():
            self.path.touch(0o600)
            flush(folder)
        with marks_path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), _MARKS_SIZE)
        self.marks = memoryview(self._map).cast("Q")
        self._descriptor = os.open(self.path, os.O_RDWR)

    def close(self) -> None:
        os.close(self._descriptor)
        self.marks.release()
        self._map.close()

    def read(self, position: int, size: int) -> bytes:
        """Fewer bytes than `size`, where the file lacks them."""
        capacity = self.marks[CAPACITY]
        offset = position % capacity
        data = os.pread(self._descriptor, min(size, capacity - offset), offset)
        if offset + size > capacity:
            data += os.pread(self._descriptor, min(offset + size - capacity, offset), 0)
        return data

    def write(self, position: int, data: bytes) -> None:
        capacity = self.marks[CAPACITY]
        rest = memoryview(data)
        while rest:
            offset = position % capacity
            size = min(capacity - offset, _MOST_BYTES_PER_WRITE)
            written = os.pwrite(self._descriptor, rest[:size], offset)
            position += written
            rest = rest[written:]

    def flush(self) -> None:
        """Put on the disk what any worker has written so far."""
        end = max(self.marks[START], self.marks[END])  # a worker may have died within `empty`
        flush_data(self._descriptor)
        self.advance(FLUSHED, end)

    def write_unflushed_again(self) -> None:
        """With the lock held. Linux takes the pages of a failed flush for written ones."""
        start = max(self.marks[START], self.marks[FLUSHED])
        if start < self.marks[END]:
            self.write(start, self.read(start, self.marks[END] - start))

    def flush_marks(self) -> None:
        self._map.flush()

    def advance(self, mark: int, position: int) -> None:
        self.marks[mark] = max(self.marks[mark], position)

    def file_size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def empty(self) -> None:
        """Give the file's space back, with all that it holds. No entry may still be needed."""
        capacity = self.marks[CAPACITY]
        next_round = (self.marks[END] // capacity + 1) * capacity
        for mark in START, FLUSHED, END:  # in this order, so that no reader looks in between
            self.advance(mark, next_round)
        self.flush_marks()
        self.advance(FREE, next_round)
        os.ftruncate(self._descriptor, 0)

    def lock(self, *, wait: bool) -> bool:
        """Exclude other processes. The lock ends with this one, however it dies."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
