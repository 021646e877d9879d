"""The header that a stream's record begins with. What follows it is opaque to the stores."""

import json
import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

FORMAT = 1

# seq, the digest of the latest input, deadline, ttl, version, epoch as JSON, owner and origin.
_HEADER = struct.Struct("<QQdd32s68s64sI")
_EPOCH = slice(64, 132)
HEADER_SIZE = _HEADER.size

# What every step looks at: seq, digest, deadline, version and owner.
peek = struct.Struct("<QQd8x32s68x64s").unpack_from

# What every step changes, for a whole batch at a time.
COLUMNS = np.dtype(
    {
        "names": ["seq", "digest", "deadline", "ttl"],
        "formats": ["<u8", "<u8", "<f8", "<f8"],
        "itemsize": HEADER_SIZE,
    }
)


@lru_cache(maxsize=1024)
def owner_field(name: str) -> bytes:
    """As `peek` gives it."""
    return name.encode().ljust(64, b"\0")


class Header(NamedTuple):
    seq: int
    deadline: float  # seconds since 1970
    ttl: float
    version: str
    epoch: int | str
    owner: str
    origin: int = 0  # the digest of the open, which tells a repeat from another request
    digest: int = 0

    def pack(self) -> bytes:
        texts = map(str.encode, (self.version, json.dumps(self.epoch), self.owner))
        return _HEADER.pack(self.seq, self.digest, self.deadline, self.ttl, *texts, self.origin)


def header(record: bytes) -> Header:
    seq, digest, deadline, ttl, *texts, origin = _HEADER.unpack_from(record)
    version, epoch, owner = (text.rstrip(b"\0").decode() for text in texts)
    return Header(seq, deadline, ttl, version, json.loads(epoch), owner, origin, digest)


def has_header(data: bytes) -> bool:
    """Whether `header` can read it."""
    try:
        header(data)
    except (ValueError, struct.error):
        return False
    return True


def has_epoch(record: bytes, epoch: int | str) -> bool:
    """1 and "1" are the same, since a URL cannot tell them apart."""
    return record[_EPOCH].strip(b'"\0').decode() == str(epoch)


def renewed(record: bytes, idle_from: float) -> bytes:
    fields = header(record)
    return fields._replace(deadline=idle_from + fields.ttl).pack() + record[HEADER_SIZE:]
