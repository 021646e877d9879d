"""Reads what is left of an LMDB file, page by page, and passes over the pages that are damaged.

LMDB itself cannot: it stops at the first such page, and may take the process with it. This is the
layout of LMDB 0.9 on 64-bit machines, as `mdb.c` defines it.

Only what the latest commit leads to is read. The other pages hold states that streams have left.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

_MAGIC = 0xBEEFC0DE
_PAGE_HEADER = struct.Struct("=Q2xHH2x")  # its number, its flags, the end of its nodes' offsets
_META = struct.Struct("=16xI20xI84xQ8xQ")  # magic, page size, root of the tables, commit's number
_TABLE = struct.Struct("=32xQQ")  # how many entries it has, its root
_NODE = struct.Struct("=IHH")  # size of the value, flags, size of the key
_PAGE_NUMBER = struct.Struct("=Q")

_BRANCH, _LEAF = 1, 2  # a page's flags
_ON_OWN_PAGES = 1  # a node's flag, for a large value


class Damaged(Exception):
    """The file no longer says where a table is."""


class StoredTable(NamedTuple):
    size: int  # the number of entries that it should have
    items: Iterator[tuple[bytes, bytes]]  # those that can be read. Their bytes may be wrong.


class Pages:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._file_size = os.fstat(self._descriptor).st_size

    def table(self, name: bytes) -> StoredTable:
        try:
            page_size, root = self._latest_commit()
            tables = dict(self._items(page_size, root))
            size, root = _TABLE.unpack(tables[name])
        except (KeyError, struct.error):
            raise Damaged from None
        return StoredTable(size, self._items(page_size, root))

    def _latest_commit(self) -> tuple[int, int]:
        """The first two pages describe the last two commits. One alone may be the earlier."""
        magic, page_size, root, number = _META.unpack(self._read(0, _META.size))
        other_magic, _, other_root, other_number = _META.unpack(self._read(page_size, _META.size))
        if magic != _MAGIC or other_magic != _MAGIC or not page_size:
            raise Damaged
        return page_size, root if number > other_number else other_root

    def _items(self, page_size: int, root: int) -> Iterator[tuple[bytes, bytes]]:
        waiting = [root]
        seen = set()  # damage can make a loop
        while waiting:
            number = waiting.pop()
            if number in seen:
                continue
            seen.add(number)
            page = self._read(number * page_size, page_size)
            with suppress(struct.error):  # the page is cut short, or points outside itself
                stored_number, flags, end = _PAGE_HEADER.unpack_from(page)
                if stored_number != number:
                    continue
                nodes = [at for (at,) in struct.iter_unpack("=H", page[_PAGE_HEADER.size : end])]
                if flags == _BRANCH:
                    waiting += [_child(page, node) for node in reversed(nodes)]
                elif flags == _LEAF:
                    yield from (self._item(page_size, page, node) for node in nodes)

    def _item(self, page_size: int, page: bytes, node: int) -> tuple[bytes, bytes]:
        size, flags, key_size = _NODE.unpack_from(page, node)
        key_start = node + _NODE.size
        value_start = key_start + key_size
        key = page[key_start:value_start]
        if flags & _ON_OWN_PAGES:
            (number,) = _PAGE_NUMBER.unpack_from(page, value_start)
            return key, self._read(number * page_size + _PAGE_HEADER.size, size)
        return key, page[value_start : value_start + size]

    def _read(self, start: int, size: int) -> bytes:
        """Nothing, unless the file has it all."""
        if start + size > self._file_size:
            return b""
        return os.pread(self._descriptor, size, start)


def _child(page: bytes, node: int) -> int:
    """In a branch, a node's size and flags together are a page's number."""
    low, high, _ = _NODE.unpack_from(page, node)
    number: int = high << 32 | low
    return number
