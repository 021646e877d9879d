"""Rows of numbers that one worker adds to and every worker reads.

prometheus_client's own counters, shared between processes, take a lock and microseconds for each
update. Here a worker has a mapped file to itself, so an update is a write to memory.
The file is an array of entries. Each holds its labels as text, and then its row.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path

WIDTH = 18  # numbers in a row
CAPACITY = 8192  # rows of one worker

Labels = tuple[str, ...]  # a row's name; no label may hold a space
type Row = memoryview[float]

_LABELS_BYTES = 192
_ENTRY = struct.Struct(f"{_LABELS_BYTES}s{WIDTH}d")
_FILE_BYTES = CAPACITY * _ENTRY.size
_NO_FILE = -1  # for which mmap gives plain memory


class Counters:
    """One worker's rows. Several workers share a `folder`, and a lone one needs none."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._file = _NO_FILE if folder is None else _claim_file(folder)
        self._memory = memoryview(mmap.mmap(self._file, _FILE_BYTES))
        self.rows: dict[Labels, Row] = {}
        for labels, _ in _entries(self._memory):  # left by a worker that has ended
            self.add(labels)

    def add(self, labels: Labels) -> Row:
        start = len(self.rows) * _ENTRY.size
        entry = self._memory[start : start + _ENTRY.size]
        text = " ".join(labels).encode()
        entry[1 : len(text)] = text[1:]
        entry[0] = text[0]  # last, since this byte tells readers that the entry is there
        self.rows[labels] = entry[_LABELS_BYTES:].cast("d")
        return self.rows[labels]

    def of_all_workers(self) -> Iterator[tuple[Labels, list[float]]]:
        if self._folder is None:
            yield from _entries(self._memory)
            return
        for path in self._folder.iterdir():
            data = path.read_bytes()
            if len(data) == _FILE_BYTES:  # a shorter one is still being made
                yield from _entries(memoryview(data))

    def close(self) -> None:
        if self._file != _NO_FILE:
            # Closing is not enough to unlock it, because the map holds the file open too.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            os.close(self._file)


def _claim_file(folder: Path) -> int:
    """Open and lock the first of the files 0, 1, 2... that no running worker holds."""
    numbers = count()
    while True:
        file = os.open(folder / str(next(numbers)), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            continue
        if os.fstat(file).st_size < _FILE_BYTES:
            # Real zeros: writing to a sparse map on a full disk would end in SIGBUS.
            os.write(file, bytes(_FILE_BYTES))
        return file


def _entries(memory: memoryview) -> Iterator[tuple[Labels, list[float]]]:
    for text, *numbers in _ENTRY.iter_unpack(memory):
        if not text[0]:
            return
        labels = text.rstrip(b"\0").decode().split(" ")
        yield tuple(labels), numbers
