"""Streams in LMDB. A step touches `streams` alone; the other tables change at open and close.

    streams   cell/id          -> record
    users     cell/version/id  -> the time of its entry in `due`
    expired   cell/id          -> the time of its entry in `due`
    due       time, cell/id    -> nothing
    counts    cell             -> how many entries of `streams` it has, in digits

An entry in `due` is never later than the stream's deadline. The sweep moves it on if the stream
has been stepped since.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import TypeAlias

import lmdb

from rnnserve.stores import records
from rnnserve.stores.base import REMEMBER_EXPIRED

Txn: TypeAlias = "lmdb.Transaction[bytes]"

PAGE = 500  # entries that one transaction of a long job handles
_TIME = struct.Struct(">d")  # positive ones sort as their bytes do


def _keys(cell: str, ids: Sequence[str]) -> list[bytes]:
    """Built as one text and cut up, which is several times quicker. No name holds a space."""
    return f"{cell}/{f' {cell}/'.join(ids)}".encode().split(b" ") if ids else []


def _user(key: bytes, record: bytes) -> bytes:
    return key.replace(b"/", f"/{records.header(record).version}/".encode())


class StreamTables:
    def __init__(self, env: lmdb.Environment) -> None:
        self._env = env
        self._streams, self._users, self._expired, self._due, self._counts = (
            env.open_db(name) for name in (b"streams", b"users", b"expired", b"due", b"counts")
        )

    def writing(self) -> Txn:
        """A transaction, which also excludes every other writer."""
        return self._env.begin(self._streams, write=True)

    def read(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        with self._env.begin(self._streams) as txn:
            return list(map(txn.cursor().get, _keys(cell, ids)))

    def headers(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        prefix = f"{cell}/".encode()
        with self._env.begin() as txn:
            items = self._items(txn, self._streams, prefix, after.encode() + b"\0")
            return [
                (key.removeprefix(prefix).decode(), record[: records.HEADER_SIZE])
                for key, record in islice(items, limit)
            ]

    def have_expired(self, cell: str, ids: Sequence[str]) -> list[bool]:
        with self._env.begin(self._expired) as txn:
            return [txn.get(key) is not None for key in _keys(cell, ids)]

    def counts(self, cells: Sequence[str]) -> dict[str, int]:
        with self._env.begin(self._counts) as txn:
            return {cell: int(txn.get(cell.encode()) or 0) for cell in cells}

    def is_due(self, now: float) -> bool:
        with self._env.begin() as txn:
            return bool(self._due_entries(txn, now, 1))

    def are_all_used(self, versions: Sequence[tuple[str, str]]) -> bool:
        with self._env.begin() as txn:
            return all(self.is_used(txn, cell, version) for cell, version in versions)

    def commit(
        self, cell: str, ids: Sequence[str], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        keys = _keys(cell, ids)
        with self.writing() as txn:
            found = list(map(txn.cursor().replace, keys, after))
            if found == before:
                return []
            conflicts = [i for i, record in enumerate(found) if record != before[i]]
            for i in conflicts:
                if (record := found[i]) is None:
                    txn.delete(keys[i])
                else:
                    txn.put(keys[i], record)
            return conflicts

    def close(self, cell: str, id: str, before: bytes) -> bool:
        (key,) = _keys(cell, [id])
        with self.writing() as txn:
            if unchanged := txn.get(key) == before:
                self._remove(txn, key)
            return unchanged

    def is_live(self, txn: Txn, cell: str, id: str, now: float) -> bool:
        record = txn.get(_keys(cell, [id])[0])
        return record is not None and records.header(record).deadline > now

    def count(self, txn: Txn) -> int:
        return txn.stat(self._streams)["entries"]

    def is_used(self, txn: Txn, cell: str, version: str) -> bool:
        return any(self._items(txn, self._users, f"{cell}/{version}/".encode()))

    def add(self, txn: Txn, cell: str, id: str, record: bytes) -> None:
        (key,) = _keys(cell, [id])
        self._remove(txn, key)
        txn.put(key, record)
        self._recount(txn, key, +1)
        self._schedule(txn, self._users, _user(key, record), key, records.header(record).deadline)

    def remove_some(self, txn: Txn, cell: str) -> bool:
        """Remove a page of the cell's streams. False if it had none."""
        prefix = f"{cell}/".encode()
        tables = self._streams, self._expired
        keys = [key for db in tables for key, _ in islice(self._items(txn, db, prefix), PAGE)]
        for key in keys:
            self._remove(txn, key)
        return bool(keys)

    def expire_some(self, txn: Txn, now: float) -> None:
        for entry in self._due_entries(txn, now, PAGE):
            key = entry[_TIME.size :]
            record = txn.get(key)
            if record is not None and (deadline := records.header(record).deadline) > now:
                txn.delete(entry, db=self._due)
                self._schedule(txn, self._users, _user(key, record), key, deadline)
                continue
            self._remove(txn, key)
            if record is not None:
                self._schedule(txn, self._expired, key, key, now + REMEMBER_EXPIRED)

    def _schedule(self, txn: Txn, db: "lmdb._Database", name: bytes, key: bytes, at: float) -> None:
        txn.put(name, _TIME.pack(at), db=db)
        txn.put(_TIME.pack(at) + key, b"", db=self._due)

    def _remove(self, txn: Txn, key: bytes) -> None:
        """Remove every trace of a stream, whether it is live or expired."""
        if (record := txn.pop(key)) is None:
            time = txn.pop(key, db=self._expired)
        else:
            time = txn.pop(_user(key, record), db=self._users)
            self._recount(txn, key, -1)
        if time is not None:
            txn.delete(time + key, db=self._due)

    def _recount(self, txn: Txn, key: bytes, change: int) -> None:
        cell = key.partition(b"/")[0]
        if count := int(txn.pop(cell, db=self._counts) or 0) + change:
            txn.put(cell, b"%d" % count, db=self._counts)

    def _due_entries(self, txn: Txn, now: float, limit: int) -> list[bytes]:
        entries = islice(txn.cursor(self._due).iternext(values=False), limit)
        return list(takewhile(lambda entry: _TIME.unpack_from(entry)[0] <= now, entries))

    @staticmethod
    def _items(
        txn: Txn, db: "lmdb._Database", prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        cursor = txn.cursor(db)
        if cursor.set_range(prefix + start):
            yield from takewhile(lambda item: item[0].startswith(prefix), cursor)
