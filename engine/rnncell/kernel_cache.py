"""How compiled kernels are named on disk, so that no device ever loads one of other sources."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def digest_files(files: Iterable[Path]) -> str:
    """A part of the name of every cached kernel that was compiled from these files."""
    return digest(b"".join(path.read_bytes() for path in files))


def remove_stale(folder: Path, pattern: str, sources: str) -> None:
    """Delete the kernels that match `pattern` and lack the digest `sources` in their name."""
    for path in folder.glob(pattern):
        if sources not in path.name:
            with contextlib.suppress(OSError):  # the cache may be another user's
                path.unlink()
