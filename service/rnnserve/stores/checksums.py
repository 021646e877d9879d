"""What tells a stored record from a damaged one. Only the stores see checksums."""

import logging

from xxhash import xxh3_64_digest, xxh3_64_intdigest

log = logging.getLogger(__name__)

SIZE = 8


def checksum(key: bytes, data: bytes | memoryview) -> bytes:
    """It covers the key too, so that one stream's record cannot pass for another's."""
    return xxh3_64_digest(data, xxh3_64_intdigest(key))


def report_damage(cell: str, id: str) -> None:
    log.error("stream %r of cell %r is lost: its stored state is damaged", id, cell)
