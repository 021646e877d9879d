"""A seal is two checksums: of a record's header, and of the whole record.

Replicas of the first release step a stream and leave its seal as it was. Each step changes the
header, so the first checksum tells such a stale seal from a damaged state.
"""

from rnnserve.stores.checksums import checksum
from rnnserve.stores.records import HEADER_SIZE

FIELD_SUFFIX = " seal"  # a seal is stored beside its record. No id holds a space.


def seal(id: str, record: bytes) -> bytes:
    key = id.encode()
    return checksum(key, record[:HEADER_SIZE]) + checksum(key, record)


def matches(id: str, record: bytes, seal: bytes | None) -> bool:
    return seal is not None and seal.endswith(checksum(id.encode(), record))


def matches_header(id: str, record: bytes, seal: bytes | None) -> bool:
    return seal is not None and seal.startswith(checksum(id.encode(), record[:HEADER_SIZE]))
