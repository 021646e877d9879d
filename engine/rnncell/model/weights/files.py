"""Putting files on the disk, so that a crash or a power cut cannot leave them half done."""

import errno
import os
import sys
import uuid
from pathlib import Path

from rnncell.errors import ModelFileError

_NO_FULL_FLUSH = errno.ENOTSUP, errno.ENOTTY, errno.EINVAL  # as network file systems answer
_PIECE = 2**22  # bytes between flushes: a longer one would hold up the disk's other writers


def flush(path: str | os.PathLike[str]) -> None:
    """Return once a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _flush_open_file(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file so that, after any crash, it holds either all its old bytes or all these."""
    target = Path(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            for start in range(0, len(data), _PIECE):
                file.write(memoryview(data)[start : start + _PIECE])
                file.flush()
                _flush_open_file(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    flush(target.parent)


def write_model(path: str | os.PathLike[str], data: bytes) -> None:
    """Atomically, and with a failure as the engine's own error."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise ModelFileError(f"cannot write {path}: {error.strerror}") from error


def _flush_open_file(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the bytes in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NO_FULL_FLUSH:
                raise
    os.fsync(descriptor)
