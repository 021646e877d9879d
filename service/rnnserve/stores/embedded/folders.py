"""Making folders, and locking them. A lock ends with its process, however that dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rnncell.model.weights.files import flush


def make_folder(path: Path) -> None:
    """Make a private folder, with its parents, so that a power cut cannot undo it."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in missing:
        flush(folder.parent)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other threads and processes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Presence:
    """Tells others, until it is closed, that this process uses something.

    All who use it hold a shared lock on one path. They must come, ask and go one at a time,
    under `locked`.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def is_alone(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        else:
            return True
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # a failed attempt gives it up too

    def close(self) -> None:
        os.close(self._descriptor)


def disk_usage(folder: Path) -> int:
    """The bytes that its files take on the disk. A sparse file takes less than its length."""
    blocks = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(FileNotFoundError):  # it was removed meanwhile
                blocks += Path(parent, file).lstat().st_blocks
    return 512 * blocks
