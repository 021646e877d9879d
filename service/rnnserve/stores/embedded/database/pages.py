"""Reads what is left of an LMDB file, page by page, and passes over the pages that are damaged.

LMDB itself cannot: it stops at the first such page, and may take the process with it. This is the
layout of LMDB 0.9 on 64-bit machines, as `mdb.c` defines it.

Only what the latest commit leads to is read. The other pages hold states that streams have left.
"""

import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple

_MAGIC = 0xBEEFC0DE
_PAGE_HEADER = struct.Struct("=Q2xHHH")  # its number, flags, the start and end of its free space
_META = struct.Struct("=16xI20xI36xQ40xQ8xQ")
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


class _Meta(NamedTuple):
    """One of the first two pages, which describe the last two commits."""

    magic: int
    page_size: int
    free_root: int  # of the pages that commits have freed, by the commits' numbers
    root: int  # of the tables
    number: int


class _Page(NamedTuple):
    data: bytes
    is_leaf: bool
    nodes: Sequence[int]  # where each begins, in the order of their keys
    free_end: int  # the nodes fill the page from here on


class Pages:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = file.fileno()
        self._file_size = os.fstat(self._descriptor).st_size
        try:
            first = _Meta(*_META.unpack(self._read(0, _META.size)))
            second = _Meta(*_META.unpack(self._read(first.page_size, _META.size)))
        except struct.error:
            raise Damaged from None
        if first.magic != _MAGIC or second.magic != _MAGIC or not first.page_size:
            raise Damaged  # one alone may be the earlier
        self._page_size = first.page_size
        numbers = self._commit_numbers(first, second)
        self.has_wrong_commit_number = numbers != (first.number, second.number)
        latest = first if numbers[0] > numbers[1] else second
        self._tables = dict(self._items(latest.root))

    def table(self, name: bytes) -> StoredTable:
        size, root = self._size_and_root(name)
        return StoredTable(size, self._items(root))

    def sizes_add_up(self, name: bytes) -> bool:
        """Whether a table's nodes fill their pages exactly. LMDB moves memory by their sizes."""
        _, root = self._size_and_root(name)
        return all(_sizes_add_up(page) for page in self._pages(root))

    def _commit_numbers(self, first: _Meta, second: _Meta) -> tuple[int, int]:
        """A flipped bit in one would undo the latest commit, so the free pages have a say."""
        of_first = self._number_by_free_pages(first)
        of_second = self._number_by_free_pages(second)
        flipped = (of_first ^ first.number).bit_count() + (of_second ^ second.number).bit_count()
        if abs(of_first - of_second) == 1 and flipped == 1:
            return of_first, of_second
        if abs(first.number - second.number) > 1:  # one is wrong, so either may be the latest
            raise Damaged
        return first.number, second.number

    def _number_by_free_pages(self, meta: _Meta) -> int:
        """Every commit but a file's first frees a page."""
        keys = [key for key, _ in self._items(meta.free_root)]
        return int.from_bytes(keys[-1], sys.byteorder) if keys else meta.number

    def _size_and_root(self, name: bytes) -> tuple[int, int]:
        try:
            return _TABLE.unpack(self._tables[name])
        except KeyError, struct.error:
            raise Damaged from None

    def _pages(self, root: int) -> Iterator[_Page]:
        waiting = [root]
        seen = set()  # damage can make a loop
        while waiting:
            number = waiting.pop()
            if number in seen:
                continue
            seen.add(number)
            data = self._read(number * self._page_size, self._page_size)
            with suppress(struct.error):  # the page is cut short, or points outside itself
                stored_number, flags, free_start, free_end = _PAGE_HEADER.unpack_from(data)
                if stored_number != number or flags not in (_BRANCH, _LEAF):
                    continue
                nodes = [
                    at for (at,) in struct.iter_unpack("=H", data[_PAGE_HEADER.size : free_start])
                ]
                if flags == _BRANCH:
                    waiting += [_child(data, node) for node in reversed(nodes)]
                yield _Page(data, flags == _LEAF, nodes, free_end)

    def _items(self, root: int) -> Iterator[tuple[bytes, bytes]]:
        for page in self._pages(root):
            for node in page.nodes if page.is_leaf else ():
                with suppress(struct.error):
                    yield self._item(page.data, node)

    def _item(self, data: bytes, node: int) -> tuple[bytes, bytes]:
        size, flags, key_size = _NODE.unpack_from(data, node)
        key_start = node + _NODE.size
        value_start = key_start + key_size
        key = data[key_start:value_start]
        if flags & _ON_OWN_PAGES:
            (number,) = _PAGE_NUMBER.unpack_from(data, value_start)
            return key, self._read(number * self._page_size + _PAGE_HEADER.size, size)
        return key, data[value_start : value_start + size]

    def _read(self, start: int, size: int) -> bytes:
        """Nothing, unless the file has it all."""
        if start + size > self._file_size:
            return b""
        return os.pread(self._descriptor, size, start)


def _child(data: bytes, node: int) -> int:
    """In a branch, a node's size and flags together are a page's number."""
    low, high, _ = _NODE.unpack_from(data, node)
    number: int = high << 32 | low
    return number


def _sizes_add_up(page: _Page) -> bool:
    end = page.free_end
    for node in sorted(page.nodes):
        if node != end or node + _NODE.size > len(page.data):
            return False
        size, flags, key_size = _NODE.unpack_from(page.data, node)
        end += _NODE.size + key_size
        if page.is_leaf:
            end += _PAGE_NUMBER.size if flags & _ON_OWN_PAGES else size
        end += end % 2  # nodes begin at even offsets
    return end == len(page.data)
