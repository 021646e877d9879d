"""What a store keeps of a stream: a header, and pieces that are opaque to the store.

The first piece is a checkpoint of the stream's state. Each later one holds the inputs of a step
since then. Together these later pieces are the stream's log.
"""

import json
import struct
from collections.abc import Iterable
from typing import NamedTuple, Self

from xxhash import xxh3_64_intdigest

MOST_LOGGED_FRAMES = 64  # so no replay is longer

# A header begins with what a step changes. These are the first fields of `Header`, in its order.
MOVING = struct.Struct("<QQddQBB?")
_FIXED = struct.Struct("<I32s68s")  # origin, version, and epoch as JSON
HEADER_SIZE = MOVING.size + _FIXED.size
STEPPED = struct.Struct(f"{MOVING.format}{_FIXED.size}s")  # those fields, and then the rest whole
PIECES_AT = 40  # the byte that holds `Header.pieces`
_EPOCH = slice(HEADER_SIZE - 68, HEADER_SIZE)

peek = struct.Struct("<QQd23x32s").unpack_from  # seq, digest, deadline and version


class Header(NamedTuple):
    seq: int
    digest: int  # of the latest step's input, which tells a repeat from another step
    deadline: float  # seconds since 1970
    ttl: float
    checksum: int  # of the pieces
    pieces: int
    logged_frames: int
    has_output: bool  # whether it has taken a frame
    origin: int  # the digest of the open, which tells a repeat from another request
    version: str
    epoch: int | str

    @classmethod
    def opening(cls, now: float, ttl: float, version: str, epoch: int | str, origin: int) -> Self:
        """A new stream's, which `with_checkpoint` completes."""
        return cls(0, 0, now + ttl, ttl, 0, 0, 0, False, origin, version, epoch)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        origin, version, epoch = _FIXED.unpack_from(data, MOVING.size)
        texts = version.rstrip(b"\0").decode(), json.loads(epoch.rstrip(b"\0"))
        return cls._make((*MOVING.unpack_from(data), origin, *texts))

    def pack(self) -> bytes:
        fixed = _FIXED.pack(self.origin, self.version.encode(), json.dumps(self.epoch).encode())
        return MOVING.pack(*self[:-3]) + fixed

    def with_checkpoint(self, checkpoint: bytes) -> Record:
        """A record that has no log."""
        header = self._replace(checksum=checksum_of([checkpoint]), pieces=1, logged_frames=0)
        return Record(header.pack(), [checkpoint])


class Record(NamedTuple):
    header: bytes
    pieces: list[bytes]

    def is_intact(self) -> bool:
        """Whether these are the pieces that the header was made for."""
        checksum: int = MOVING.unpack_from(self.header)[4]
        return checksum_of(self.pieces) == checksum


def checksum_of(pieces: Iterable[bytes], earlier: int = 0) -> int:
    """`earlier` is the checksum of the pieces before these, so that a step hashes only its own."""
    for piece in pieces:
        earlier = xxh3_64_intdigest(piece, earlier)
    return earlier


def has_epoch(header: bytes, epoch: int | str) -> bool:
    """1 and "1" are the same, since a URL cannot tell them apart."""
    return header[_EPOCH].strip(b'"\0').decode() == str(epoch)


def is_same_stream(header: bytes, other: bytes) -> bool:
    """Whether they have the same origin, version and epoch."""
    return header[MOVING.size :] == other[MOVING.size :]
