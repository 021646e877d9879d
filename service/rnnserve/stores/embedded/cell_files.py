"""Cells as files, each written whole by fsync and rename: a folder per cell, a file per version."""

import fcntl
import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import FileIO
from pathlib import Path

from rnncell import write_atomically
from rnnserve.stores.base import CellRecord
from rnnserve.support.problems import Problem

log = logging.getLogger(__name__)

FORMAT = 1
_RECORD, _WEIGHTS = "cell.json", ".safetensors"
_FOLDER = re.compile(r"(\w[\w.-]*)-[0-9a-f]{8}", re.ASCII)
_UNREADABLE = PermissionError, IsADirectoryError  # faults of one file, and not of the disk


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Exclude other threads and processes. The lock ends with its process, however that dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Paths are text wherever a thousand cells are gone through: `Path` would take most of the time.
def _entries(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)  # noqa: PTH208
    return []


def _checksum(record: CellRecord) -> int:
    return zlib.crc32(json.dumps(record).encode())


@lru_cache(maxsize=1024)
def _parse(data: bytes) -> CellRecord:
    fields = json.loads(data)
    if (format := fields.pop("format")) != FORMAT:
        raise ValueError(f"it is in format {format}, and this release reads format {FORMAT}")
    if fields.pop("checksum") != _checksum(record := CellRecord(**fields)):
        raise ValueError("its checksum does not match its contents")
    return record


class CellFiles:
    """Reading needs no lock. Whoever changes anything holds `locked(root)`."""

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, exist_ok=True)
        self.root, self._revision = root, root.with_name("revision")
        self._reported: set[str] = set()

    def _folder(self, name: str) -> str:
        # The checksum keeps "a" and "A" apart where the file system does not.
        return f"{self.root}/{name}-{zlib.crc32(name.encode()):08x}"

    def _record_path(self, name: str) -> str:
        return f"{self._folder(name)}/{_RECORD}"

    def weights_path(self, name: str, version: str) -> Path:
        return Path(self._folder(name), version + _WEIGHTS)

    def revision(self) -> int:
        """The length of a sparse file, which grows on a full disk too."""
        with suppress(FileNotFoundError):
            return self._revision.stat().st_size
        return 0

    def _revise(self) -> None:
        self._revision.touch(0o600)
        os.truncate(self._revision, self.revision() + 1)

    def exists(self, name: str) -> bool:
        return Path(self._record_path(name)).exists()

    def names(self) -> list[str]:
        """Of the folders. One may lack its record, while it is made or after a crash."""
        found = map(_FOLDER.fullmatch, os.listdir(self.root))  # noqa: PTH208
        return sorted({match[1] for match in found if match})

    def recorded_names(self) -> list[str]:
        return [name for name in self.names() if os.access(self._record_path(name), os.F_OK)]

    def versions(self, name: str) -> list[str]:
        files = _entries(self._folder(name))
        return sorted(file.removesuffix(_WEIGHTS) for file in files if file.endswith(_WEIGHTS))

    def read(self, name: str) -> CellRecord | None:
        try:
            with FileIO(self._record_path(name)) as file:
                return _parse(file.readall())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (*_UNREADABLE, ValueError, TypeError, KeyError, AttributeError) as error:
            raise Problem("cell_damaged", f"the record of {name!r} is damaged: {error}") from None

    def read_all(self) -> list[CellRecord]:
        """The records that are intact."""
        records = []
        for name in self.names():
            try:
                records.append(self.read(name))
            except Problem as problem:
                if name not in self._reported:
                    self._reported.add(name)
                    log.error("%s", problem)
        return [record for record in records if record]

    def read_weights(self, name: str, version: str) -> bytes | None:
        try:
            return self.weights_path(name, version).read_bytes()
        except FileNotFoundError:
            return None
        except _UNREADABLE as error:
            raise Problem("cell_damaged", f"{name!r} cannot be loaded: {error}") from None

    def write(self, record: CellRecord, saved: bytes | None) -> None:
        """The record goes last, so a crash leaves the earlier version current."""
        self._revise()  # so that a sweep removes what a failure leaves
        Path(self._folder(record.name)).mkdir(exist_ok=True)
        sync_folder(self.root)
        if saved is not None and record.version is not None:
            write_atomically(self.weights_path(record.name, record.version), saved)
        fields = {"format": FORMAT, **record._asdict(), "checksum": _checksum(record)}
        write_atomically(Path(self._record_path(record.name)), json.dumps(fields).encode())
        self._revise()

    def discard_version(self, name: str, version: str) -> None:
        """Quick, like `discard`: cleaning frees the space."""
        self.weights_path(name, version).replace(f"{self._folder(name)}/.{version}")
        self._revise()

    def discard(self, name: str) -> None:
        Path(self._folder(name)).replace(self.root / f".{os.urandom(8).hex()}")
        self._revise()

    def clean_root(self) -> None:
        """Remove the cells that were discarded."""
        for folder in list(self.root.glob(".*")):
            if folder.is_dir():
                sync_folder(self.root)
                shutil.rmtree(folder)

    def clean(self, name: str) -> None:
        """Remove the versions that were discarded, and what a crash left half written."""
        for file in _entries(folder := self._folder(name)):
            if file.startswith("."):
                Path(folder, file).unlink()
