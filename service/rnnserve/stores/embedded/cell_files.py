"""Cells as files, each written whole or not at all: a folder per cell, a file per version."""

import json
import logging
import os
import re
import shutil
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Any

from rnncell.model.weights.files import flush, write_atomically
from rnnserve.stores.cells import CellRecord, History, history_fields, history_from_fields
from rnnserve.stores.embedded.folders import make_folder
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

FORMAT = 2  # format 1 is the same, but has no history
_RECORD = "cell.json"
_WEIGHTS = ".safetensors"
_REVISION_BYTES = 8
_SETTLING_SECONDS = 2  # after which no file system gives a later change the same time
_FOLDER = re.compile(r"(\w[\w.-]*)-[0-9a-f]{8}", re.ASCII)
_UNREADABLE = PermissionError, IsADirectoryError  # faults of one file, and not of the disk


# Paths are text wherever a thousand cells are gone through: `Path` would take most of the time.
def _entries(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)  # noqa: PTH208
    return []


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(list(fields.values())).encode())


@lru_cache(maxsize=1024)
def _parse(data: bytes) -> tuple[CellRecord, History]:
    fields = json.loads(data)
    format = fields.pop("format")
    if format not in (1, FORMAT):
        raise ValueError(f"it is in format {format}, and this release reads up to format {FORMAT}")
    checksum = fields.pop("checksum")
    record = CellRecord.from_fields(fields)
    history = [] if format == 1 else fields["history"]
    covered = record.fields() if format == 1 else record.fields() | {"history": history}
    if checksum != _checksum(covered):
        raise ValueError("its checksum does not match its contents")
    return record, history_from_fields(history)


def _read(path: str) -> tuple[CellRecord, History]:
    with FileIO(path) as file:
        return _parse(file.readall())


@lru_cache(maxsize=1024)
def _read_once(path: str, inode: int, changed_at: int) -> tuple[CellRecord, History]:
    """Every forward asks for its model's record, which seldom changes."""
    return _read(path)


class CellFiles:
    """Reading needs no lock. Whoever changes anything holds `locked(root)`."""

    def __init__(self, root: Path) -> None:
        make_folder(root)
        self.root = root
        self._revision = root.with_name("revision")
        self._reported: set[str] = set()

    def _folder(self, name: str) -> str:
        # The checksum keeps "a" and "A" apart where the file system does not.
        return f"{self.root}/{name}-{zlib.crc32(name.encode()):08x}"

    def _record_path(self, name: str) -> str:
        return f"{self._folder(name)}/{_RECORD}"

    def weights_path(self, name: str, version: str) -> Path:
        return Path(self._folder(name), version + _WEIGHTS)

    def revision(self) -> int:
        with suppress(FileNotFoundError), self._revision.open("rb") as file:
            return int.from_bytes(file.read(_REVISION_BYTES))
        return 0

    def _revise(self) -> None:
        """The number is overwritten in place, which a full disk allows."""
        self._revision.touch(0o600)
        with self._revision.open("r+b") as file:
            file.write(os.urandom(_REVISION_BYTES))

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

    def has_version(self, name: str, version: str) -> bool:
        return self.weights_path(name, version).exists()

    def read(self, name: str) -> tuple[CellRecord, History] | None:
        path = self._record_path(name)
        try:
            status = os.stat(path)  # noqa: PTH116
            if time.time() - status.st_ctime < _SETTLING_SECONDS:
                return _read(path)
            return _read_once(path, status.st_ino, status.st_ctime_ns)
        except FileNotFoundError, NotADirectoryError:
            return None
        except (*_UNREADABLE, ValueError, TypeError, KeyError, AttributeError) as error:
            raise Problem("cell_damaged", f"the record of {name!r} is damaged: {error}") from None

    def read_all(self) -> list[tuple[CellRecord, History]]:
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

    def write(self, record: CellRecord, saved: bytes | None, history: History = ()) -> None:
        """The record goes last, so a crash leaves the earlier version current."""
        self._revise()  # so that expiry removes what a failure leaves
        Path(self._folder(record.name)).mkdir(exist_ok=True)
        flush(self.root)
        if saved is not None and record.version is not None:
            write_atomically(self.weights_path(record.name, record.version), saved)
        fields = record.fields() | {"history": history_fields(history)}
        text = json.dumps({"format": FORMAT, **fields, "checksum": _checksum(fields)})
        write_atomically(Path(self._record_path(record.name)), text.encode())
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
                flush(self.root)
                shutil.rmtree(folder)

    def clean(self, name: str) -> None:
        """Remove the versions that were discarded, and what a crash left half written."""
        folder = self._folder(name)
        for file in _entries(folder):
            if file.startswith("."):
                Path(folder, file).unlink()
