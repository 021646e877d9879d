"""Checks that come before a file's contents are unpacked: declared sizes, and checksums."""

import math
import zipfile
from collections.abc import Iterable
from pathlib import Path

from rnncell.errors import ModelFileError

MIB = 2**20
# Trained weights hardly compress, so a real model is at most a few times larger than its file.
_GROWTH = 16
_ALLOWANCE = 128 * MIB  # on top of that, for small files that are mostly zeros


def tensor_bytes(shape: Iterable[int], itemsize: int = 4) -> int:
    """What a tensor will take. Narrower numbers count as float32, since they become that."""
    return abs(math.prod(shape)) * max(itemsize, 4)


class SizeBudget:
    """The bytes that a file may grow to. A reader spends them before it allocates."""

    def __init__(self, file_bytes: int) -> None:
        self.file_bytes = file_bytes
        self._spent = 0

    def spend(self, size: int, what: str) -> None:
        limit = _ALLOWANCE + _GROWTH * self.file_bytes
        if self._spent + size > limit:
            raise ModelFileError(
                f"with {what} it would grow to {self._spent + size:,} bytes; the limit for a file "
                f"of {self.file_bytes:,} bytes is {limit:,}"
            )
        self._spent += size


def check_zip(path: Path) -> None:
    """Refuse an archive that is too large unpacked, or fails a checksum.

    The readers bound no sizes, and check only the members that they read to their end.
    """
    budget = SizeBudget(path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        for member in members:
            name = f"{member.filename!r:.200}"
            # zipfile unpacks the other methods without any bound.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ModelFileError(f"{name} must be stored plain, or compressed by deflate")
            budget.spend(member.file_size, name)
        has_checksums = any(member.CRC for member in members)  # torch.save can leave them out
        damaged = archive.testzip() if has_checksums else None
    if damaged is not None:
        raise ModelFileError(f"the file is damaged: {damaged!r:.200} fails its CRC checksum")
