"""Rows of numbers that one worker adds to and every worker reads.

prometheus_client's own counters, shared between processes, take a lock and microseconds for each
update. Here a worker has a mapped file to itself, so an update is a store to memory.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TypeAlias

WIDTH = 18  # numbers in a row
CAPACITY = 8192  # rows of one worker

Labels = tuple[str, ...]  # none has a space
Row: TypeAlias = "memoryview[float]"

_LABELS_SIZE = 192
_ENTRY = struct.Struct(f"{_LABELS_SIZE}s{WIDTH}d")
_SIZE = CAPACITY * _ENTRY.size


class Tallies:
    def __init__(self, folder: Path | None) -> None:
        """Workers share `folder`. One that starts takes over the rows of one that has ended."""
        self._folder = folder
        self._file = -1 if folder is None else _claim(folder)
        self._memory = memoryview(mmap.mmap(self._file, _SIZE))
        self.rows: dict[Labels, Row] = {}
        for labels, _ in _entries(self._memory):
            self.add(labels)

    def add(self, labels: Labels) -> Row:
        start = len(self.rows) * _ENTRY.size
        text = " ".join(labels).encode()
        # The first byte goes last, since it tells readers that the entry is there.
        self._memory[start + 1 : start + len(text)] = text[1:]
        self._memory[start] = text[0]
        row = self.rows[labels] = self._memory[start + _LABELS_SIZE : start + _ENTRY.size].cast("d")
        return row

    def of_all_workers(self) -> Iterator[tuple[Labels, list[float]]]:
        if self._folder is None:
            yield from _entries(self._memory)
            return
        for path in self._folder.iterdir():
            if len(data := path.read_bytes()) == _SIZE:
                yield from _entries(memoryview(data))

    def close(self) -> None:
        if self._file >= 0:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # the map has a descriptor of its own
            os.close(self._file)


def _claim(folder: Path) -> int:
    numbers = count()
    while True:
        file = os.open(folder / str(next(numbers)), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(file)
            continue
        if os.fstat(file).st_size < _SIZE:
            os.write(file, bytes(_SIZE))  # on a full disk, a sparse map would end in SIGBUS
        return file


def _entries(memory: memoryview) -> Iterator[tuple[Labels, list[float]]]:
    for text, *numbers in _ENTRY.iter_unpack(memory):
        if not text[0]:
            return
        yield tuple(text.rstrip(b"\0").decode().split(" ")), numbers
