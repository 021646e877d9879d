"""How compiled kernels are named on disk, so that no device ever loads one of other sources."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

COMPILE_LOG = logging.getLogger("rnncell.compiling")


@functools.cache
def announce_compiling() -> None:
    """Say what the process is waiting for. Once is enough, though each kernel calls it."""
    COMPILE_LOG.info(
        "compiling kernels for this CPU, which takes a few seconds. They are then kept on disk"
    )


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
