"""Streams in LMDB. A key is cell/address.

    streams     key            -> its generation and header, their checksum, and its pieces
    index       key            -> an `IndexEntry`, for a live stream or one that was lately removed
    due         time, key      -> nothing
    by_version  cell/version   -> the number of its live streams
    by_owner    /owner         -> the same

A record gets a new, random generation each time that it is written. Steps in the journal name the
generation that they follow, so writing or removing a record makes them void at one stroke.

An entry's time is never later than its stream's deadline. Expiry moves it on if the stream has been
stepped since. The index holds all that it takes to remove a stream whose record is damaged.
"""

import secrets
import struct
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple, Self

import lmdb
import msgspec

from rnnserve.stores import checksums
from rnnserve.stores.addresses import owner_of
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.records import HEADER_SIZE, Header, Record
from rnnserve.stores.streams import REMEMBER_DAMAGED, REMEMBER_EXPIRED

type Txn = lmdb.Transaction[bytes]
type Table = lmdb._Database

STREAMS, INDEX = b"streams", b"index"
TABLE_NAMES = STREAMS, INDEX, b"due", b"by_version", b"by_owner"

CHUNK = 128  # streams that one transaction of a long job handles
LONGEST_KEY = 500  # bytes. LMDB allows 511, and `due` puts a time before each.
TIME = struct.Struct(">d")  # positive ones sort as their bytes do

LIVE, EXPIRED, DAMAGED = range(3)
_ENTRY = struct.Struct(">dB32s64s")
_GENERATION_SIZE = 8
_PIECES_START = _GENERATION_SIZE + HEADER_SIZE + checksums.SIZE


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


class StoredHeader(NamedTuple):
    generation: int
    header: bytes


def key_of(cell: str, address: str) -> bytes:
    return f"{cell}/{address}".encode()


def split_key(key: bytes) -> tuple[str, str]:
    cell, _, address = key.decode(errors="replace").partition("/")
    return cell, address


def stored_header(key: bytes, value: bytes) -> StoredHeader | None:
    """None if it is damaged."""
    data = checksums.unsealed(key, value[:_PIECES_START])
    if data is None:
        return None
    return StoredHeader(int.from_bytes(data[:_GENERATION_SIZE]), data[_GENERATION_SIZE:])


def stored_pieces(value: bytes) -> list[bytes]:
    """They may be damaged, which their header's checksum shows."""
    try:
        return msgspec.msgpack.decode(memoryview(value)[_PIECES_START:], type=list[bytes])
    except msgspec.DecodeError:
        return []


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

    def header(self, txn: Txn, key: bytes) -> StoredHeader | None:
        return stored_header(key, txn.get(key, b""))

    def pieces(self, txn: Txn, key: bytes) -> list[bytes]:
        return stored_pieces(txn.get(key, b""))

    def addresses(self, txn: Txn, cell: str, after: str) -> Iterator[str]:
        """In order."""
        items = _items(txn, self._streams, key_of(cell, ""), start=after.encode() + b"\0")
        return (split_key(key)[1] for key, _ in items)

    def status(self, txn: Txn, key: bytes) -> int | None:
        entry = self._entry(txn, key)
        return None if entry is None else entry.status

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

    def add(self, txn: Txn, key: bytes, record: Record, generation: int | None = None) -> int:
        """In place of any earlier stream. Returns its size."""
        header = Header.unpack(record.header)
        owner = owner_of(split_key(key)[1])
        entry = IndexEntry(header.deadline, LIVE, header.version.encode(), owner.encode())
        self.remove(txn, key)
        self._enter(txn, key, entry)
        self._recount(txn, key, entry, +1)
        return self.put(txn, key, record, generation)

    def put(self, txn: Txn, key: bytes, record: Record, generation: int | None = None) -> int:
        """A later record of a stream that is there, on the same version. Returns its size."""
        if generation is None:
            generation = secrets.randbits(8 * _GENERATION_SIZE)
        start = checksums.sealed(key, generation.to_bytes(_GENERATION_SIZE) + record.header)
        value = start + msgspec.msgpack.encode(record.pieces)
        txn.put(key, value)
        return len(value)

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
        report_damage(*split_key(key))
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

    def expire_some(
        self, txn: Txn, now: float, header_of: Callable[[str, str], bytes | None]
    ) -> None:
        """`header_of` gives a stream's latest header, by its cell and address."""
        for due_key in self._due_keys(txn, now, limit=CHUNK):
            txn.delete(due_key, db=self._due)
            key = due_key[TIME.size :]
            entry = self._entry(txn, key)
            if entry is None:
                continue
            header = header_of(*split_key(key))
            if header is None and entry.status == LIVE:
                self.remove_damaged(txn, key, now)
            elif header is None:
                self.remove(txn, key)
            elif (deadline := Header.unpack(header).deadline) > now:
                self._enter(txn, key, entry._replace(time=deadline))
            else:
                self.remove_and_remember(txn, key, EXPIRED, now + REMEMBER_EXPIRED)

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
