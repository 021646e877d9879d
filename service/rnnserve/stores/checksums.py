"""What tells a stored header from a damaged one. The header in turn vouches for the pieces."""

import logging

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from rnnserve.stores import addresses

log = logging.getLogger(__name__)

SIZE = 8


def sealed(key: bytes, data: bytes) -> bytes:
    """With a checksum that covers the key too, so that no stream's data can pass for another's."""
    return data + xxh3_64_digest(data, xxh3_64_intdigest(key))


def unsealed(key: bytes, value: bytes) -> bytes | None:
    """None if it is damaged."""
    data = value[:-SIZE]
    return data if sealed(key, data) == value else None


def report_damage(cell: str, address: str) -> None:
    id = addresses.id_of(address)
    log.error("stream %r of cell %r is lost: its stored state is damaged", id, cell)
