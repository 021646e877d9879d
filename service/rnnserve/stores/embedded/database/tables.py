"""Streams in LMDB. A step touches `streams` alone; the other tables change at open and close.

    streams     cell/id        -> the record, and its checksum
    index       cell/id        -> an `IndexEntry`, for a live stream or one that was lately removed
    due         time, cell/id  -> nothing
    by_version  cell/version   -> the number of its live streams
    by_owner    /owner         -> the same

An entry's time is never later than its stream's deadline. Expiry moves it on if the stream has been
stepped since. The index holds all that it takes to remove a stream whose record is damaged.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple, Self, TypeAlias

import lmdb

from rnnserve.stores import checksums, records
from rnnserve.stores.checksums import checksum, report_damage
from rnnserve.stores.streams import REMEMBER_DAMAGED, REMEMBER_EXPIRED, Fate

Txn: TypeAlias = "lmdb.Transaction[bytes]"
Table: TypeAlias = "lmdb._Database"

STREAMS, INDEX = b"streams", b"index"
TABLE_NAMES = STREAMS, INDEX, b"due", b"by_version", b"by_owner"

CHUNK = 128  # streams that one transaction of a long job handles
LONGEST_KEY = 500  # bytes. LMDB allows 511, and `due` puts a time before each.
TIME = struct.Struct(">d")  # positive ones sort as their bytes do

LIVE, EXPIRED, DAMAGED = range(3)
_ENTRY = struct.Struct(">dB32s64s")


class IndexEntry(NamedTuple):
    time: float  # when expiry must next look at it
    status: int
    version: bytes = b""
    owner: bytes = b""

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        time, status, version, owner = _ENTRY.unpack(data.ljust(_ENTRY.size, b"\0")[: _ENTRY.size])
        return cls(time, status, version.rstrip(b"\0"), owner.rstrip(b"\0"))

    def pack(self) -> bytes:
        return _ENTRY.pack(*self).rstrip(b"\0")


def key_of(cell: str, id: str) -> bytes:
    return f"{cell}/{id}".encode()


def with_checksum(key: bytes, record: bytes) -> bytes:
    return record + checksum(key, record)


def intact_record(key: bytes, value: bytes | None) -> bytes | None:
    """The record, unless there is none or it is damaged."""
    if value is None:
        return None
    record = value[: -checksums.SIZE]
    return record if value.endswith(checksum(key, record)) else None


class Tables:
    def __init__(self, env: lmdb.Environment) -> None:
        self._env = env
        self._all = [env.open_db(name) for name in TABLE_NAMES]
        self._streams, self._index, self._due, self._by_version, self._by_owner = self._all

    def reading(self) -> Txn:
        """A transaction that waits for nobody."""
        return self._env.begin(self._streams)

    def writing(self) -> Txn:
        """A transaction that excludes every other writer."""
        return self._env.begin(self._streams, write=True)

    def read(self, txn: Txn, keys: Sequence[bytes]) -> list[bytes | None]:
        cursor = txn.cursor()
        return [intact_record(key, cursor.get(key)) for key in keys]

    def headers(self, txn: Txn, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        prefix = key_of(cell, "")
        items = _items(txn, self._streams, prefix, start=after.encode() + b"\0")
        sound = ((key, value) for key, value in items if intact_record(key, value))
        return [
            (key.removeprefix(prefix).decode(), value[: records.HEADER_SIZE])
            for key, value in islice(sound, limit)
        ]

    def fate(self, txn: Txn, key: bytes) -> Fate | None:
        entry = self._entry(txn, key)
        if entry is None or self._record(txn, key):
            return None
        return "expired" if entry.status == EXPIRED else "damaged"

    def is_newly_damaged(self, txn: Txn, key: bytes) -> bool:
        entry = self._entry(txn, key)
        return entry is not None and entry.status == LIVE and not self._record(txn, key)

    def is_live(self, txn: Txn, key: bytes, now: float) -> bool:
        record = self._record(txn, key)
        return record is not None and records.header(record).deadline > now

    def is_due(self, txn: Txn, now: float) -> bool:
        return bool(self._due_keys(txn, now, limit=1))

    def is_used(self, txn: Txn, cell: str, version: str) -> bool:
        return txn.get(key_of(cell, version), db=self._by_version) is not None

    def count(self, txn: Txn) -> int:
        return txn.stat(self._streams)["entries"]

    def count_of_cell(self, txn: Txn, cell: str) -> int:
        return sum(_number(count) for _, count in _items(txn, self._by_version, key_of(cell, "")))

    def count_of_owner(self, txn: Txn, owner: str) -> int:
        return _number(txn.get(b"/" + owner.encode(), db=self._by_owner))

    def bytes_in_use(self, txn: Txn) -> int:
        total = 0
        for table in self._all:
            stat = txn.stat(table)
            pages = stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"]
            total += pages * stat["psize"]
        return total

    def add(self, txn: Txn, key: bytes, record: bytes) -> None:
        header = records.header(record)
        entry = IndexEntry(header.deadline, LIVE, header.version.encode(), header.owner.encode())
        self.remove(txn, key)
        txn.put(key, with_checksum(key, record))
        self._enter(txn, key, entry)
        self._recount(txn, key, entry, +1)

    def replace(
        self, txn: Txn, keys: Sequence[bytes], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        """Returns the positions of the records that are no longer as `before`."""
        cursor = txn.cursor()
        conflicts = []
        for position, key in enumerate(keys):
            if cursor.get(key, b"").startswith(before[position]):
                cursor.put(key, with_checksum(key, after[position]))
            else:
                conflicts.append(position)
        return conflicts

    def close(self, txn: Txn, key: bytes, before: bytes) -> bool:
        if self._record(txn, key) != before:
            return False
        self.remove(txn, key)
        return True

    def remove(self, txn: Txn, key: bytes) -> None:
        """Remove every trace of a stream, whether it is live or remembered."""
        txn.delete(key)
        entry = self._entry(txn, key)
        if entry is None:
            return
        txn.delete(key, db=self._index)
        txn.delete(TIME.pack(entry.time) + key, db=self._due)
        if entry.status == LIVE:
            self._recount(txn, key, entry, -1)

    def remove_and_remember(self, txn: Txn, key: bytes, status: int, until: float) -> None:
        self.remove(txn, key)
        self._enter(txn, key, IndexEntry(until, status))

    def remove_damaged(self, txn: Txn, key: bytes, now: float) -> None:
        cell, _, id = key.decode(errors="replace").partition("/")
        report_damage(cell, id)
        self.remove_and_remember(txn, key, DAMAGED, now + REMEMBER_DAMAGED)

    def remove_some(self, txn: Txn, cell: str) -> bool:
        """Remove a chunk of the cell's streams. False if it had none."""
        prefix = key_of(cell, "")
        for table in self._index, self._streams, self._by_version:  # damage may leave strays
            keys = [key for key, _ in islice(_items(txn, table, prefix), CHUNK)]
            for key in keys:
                self.remove(txn, key)
                txn.delete(key, db=table)
            if keys:
                return True
        return False

    def expire_some(self, txn: Txn, now: float) -> None:
        for due_key in self._due_keys(txn, now, limit=CHUNK):
            txn.delete(due_key, db=self._due)
            key = due_key[TIME.size :]
            entry = self._entry(txn, key)
            if entry is None:
                continue
            record = self._record(txn, key)
            if record is None and entry.status == LIVE:
                self.remove_damaged(txn, key, now)
            elif record is None:
                self.remove(txn, key)
            elif (deadline := records.header(record).deadline) > now:
                self._enter(txn, key, entry._replace(time=deadline))
            else:
                self.remove_and_remember(txn, key, EXPIRED, now + REMEMBER_EXPIRED)

    def _record(self, txn: Txn, key: bytes) -> bytes | None:
        return intact_record(key, txn.get(key))

    def _entry(self, txn: Txn, key: bytes) -> IndexEntry | None:
        data = txn.get(key, db=self._index)
        return None if data is None else IndexEntry.unpack(data)

    def _enter(self, txn: Txn, key: bytes, entry: IndexEntry) -> None:
        txn.put(key, entry.pack(), db=self._index)
        txn.put(TIME.pack(entry.time) + key, b"", db=self._due)

    def _recount(self, txn: Txn, key: bytes, entry: IndexEntry, change: int) -> None:
        cell, _, _ = key.partition(b"/")
        _add_to_count(txn, self._by_version, cell + b"/" + entry.version, change)
        _add_to_count(txn, self._by_owner, b"/" + entry.owner, change)  # a key cannot be empty

    def _due_keys(self, txn: Txn, now: float, limit: int) -> list[bytes]:
        keys = islice(txn.cursor(self._due).iternext(values=False), limit)
        end = TIME.pack(now)
        return [key for key in keys if key[: TIME.size] <= end]


def _items(
    txn: Txn, table: Table, prefix: bytes, start: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    cursor = txn.cursor(table)
    if cursor.set_range(prefix + start):
        yield from takewhile(lambda item: item[0].startswith(prefix), cursor)


def _number(data: bytes | None) -> int:
    return int.from_bytes(data or b"")


def _add_to_count(txn: Txn, table: Table, key: bytes, change: int) -> None:
    count = _number(txn.get(key, db=table)) + change
    if count > 0:
        txn.put(key, count.to_bytes(8), db=table)
    else:
        txn.delete(key, db=table)
