"""An entry of the journal is one commit. It has a prefix and three parts:

    names     its cell; each stream's address, generation and piece's size; and the FLUSHED mark
    headers   the streams' new headers
    pieces    their pieces

Each part has a checksum of its own, so that the names tell whom damage to the others has touched.
The checksums cover the entry's position, which tells it from what an earlier round left there.
"""

import struct
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest as checksum

from rnnserve.stores.embedded.journal.ring import CAPACITY, FLUSHED, RUN, Ring
from rnnserve.stores.records import HEADER_SIZE
from rnnserve.stores.streams import Commit

_MAGIC = b"\xd1rnj"
_PREFIX = struct.Struct("<4sIQQQQ")  # magic, the size of the names, the run, and the checksums
_SEARCH_BYTES = 2**20


class JournalEntry(msgspec.Struct, gc=False):
    cell: str
    addresses: Sequence[str]
    generations: Sequence[int]  # of the streams' records in the database, which the steps follow
    sizes: Sequence[int]
    headers: Sequence[bytes] | None  # None if they are damaged
    flushed: int  # the mark when it was written
    start: int
    pieces_start: int
    end: int


def encode(
    ring: Ring, start: int, cell: str, generations: Sequence[int], commit: Commit
) -> tuple[JournalEntry, bytes]:
    sizes = list(map(len, commit.pieces))
    flushed = ring.marks[FLUSHED]
    names = msgspec.msgpack.encode((cell, commit.addresses, generations, sizes, flushed))
    headers = b"".join(commit.after)
    pieces = b"".join(commit.pieces)
    checksums = checksum(names, start), checksum(headers, start), checksum(pieces, start)
    prefix = _PREFIX.pack(_MAGIC, len(names), ring.marks[RUN], *checksums)
    data = b"".join((prefix, names, headers, pieces))
    end = start + len(data)
    pieces_start = end - len(pieces)
    entry = JournalEntry(
        cell, commit.addresses, generations, sizes, commit.after, flushed, start, pieces_start, end
    )
    return entry, data


def read(ring: Ring, start: int) -> JournalEntry | None:
    """Without its pieces. None unless its names can be read."""
    prefix = ring.read(start, _PREFIX.size)
    if len(prefix) < _PREFIX.size:
        return None
    magic, names_size, _, names_checksum, headers_checksum, _ = _PREFIX.unpack(prefix)
    if magic != _MAGIC or names_size > ring.marks[CAPACITY]:
        return None
    names = ring.read(start + _PREFIX.size, names_size)
    if checksum(names, start) != names_checksum:
        return None
    cell, addresses, generations, sizes, flushed = msgspec.msgpack.decode(names)

    headers_start = start + _PREFIX.size + names_size
    data = ring.read(headers_start, len(addresses) * HEADER_SIZE)
    headers = None
    if checksum(data, start) == headers_checksum:
        headers = [data[at : at + HEADER_SIZE] for at in range(0, len(data), HEADER_SIZE)]
    pieces_start = headers_start + len(addresses) * HEADER_SIZE
    end = pieces_start + sum(sizes)
    return JournalEntry(
        cell, addresses, generations, sizes, headers, flushed, start, pieces_start, end
    )


def is_complete(ring: Ring, entry: JournalEntry) -> bool:
    """Whether it was written since the latest recovery, and all of it has reached the file."""
    _, _, run, _, _, pieces_checksum = _PREFIX.unpack(ring.read(entry.start, _PREFIX.size))
    if run != ring.marks[RUN] or entry.headers is None:
        return False
    pieces = ring.read(entry.pieces_start, entry.end - entry.pieces_start)
    return checksum(pieces, entry.start) == int(pieces_checksum)


def next_readable(ring: Ring, after: int, end: int) -> int:
    """Where the first entry past a damaged stretch starts, or else `end`."""
    for window in range(after + 1, end, _SEARCH_BYTES):
        data = ring.read(window, min(_SEARCH_BYTES + len(_MAGIC), end - window))
        at = data.find(_MAGIC)
        while at >= 0:
            if read(ring, window + at):
                return window + at
            at = data.find(_MAGIC, at + 1)
    return end
