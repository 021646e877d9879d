"""Reads a stream as the first release stored it, under its id alone, in either store."""

import json
import struct

from rnnserve.stores.addresses import address_of
from rnnserve.stores.records import Header, Record

# seq, the digest of the latest input, deadline, ttl, version, epoch as JSON, owner and origin.
_HEADER = struct.Struct("<QQdd32s68s64sI")


def migrated(id: str, data: bytes) -> tuple[str, Record] | None:
    """Its address and its record. None if it cannot be read."""
    try:
        seq, digest, deadline, ttl, *texts, origin = _HEADER.unpack_from(data)
        version, epoch, owner = (text.rstrip(b"\0").decode() for text in texts)
        header = Header.opening(0, ttl, version, json.loads(epoch), origin)
    except ValueError, struct.error:
        return None
    header = header._replace(seq=seq, digest=digest, deadline=deadline, has_output=seq > 0)
    return address_of(id, owner), header.with_checkpoint(data[_HEADER.size :])
