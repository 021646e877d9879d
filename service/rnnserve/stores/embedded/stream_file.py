"""The LMDB file of streams, and whether it can be trusted.

Without an fsync at each commit the file survives its process, but a power loss may mix old and
new pages. So a marker names the boot during which it is written that way, and the last worker to
leave syncs the file and removes the marker. A file that another boot left marked is never opened.
"""

import fcntl
import logging
import os
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lmdb

from rnncell import write_atomically
from rnnserve.stores.embedded.cell_files import locked, sync_folder

log = logging.getLogger(__name__)

_LOCK_FILE_BYTES = 8192  # LMDB's, for its default number of readers


def boot_id() -> bytes:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"])
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


def _map_size(wanted: int) -> int:
    """The map takes address space alone, but that may be limited too."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return wanted if limit == resource.RLIM_INFINITY else min(wanted, limit // 4)


class StreamFile:
    def __init__(self, folder: Path, *, sync: bool, max_bytes: int) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder, self._marker, self._lost = folder, folder / "unsynced", folder / "lost.mdb"
        self.sync = sync
        with locked(folder):
            self._users = os.open(folder / "users", os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(self._users, fcntl.LOCK_SH)
            if self._marker.exists() and self._marker.read_bytes() != boot_id():
                self._set_aside("the machine stopped before the streams were on its disk")
            if not sync and not self._marker.exists():
                try:
                    write_atomically(self._marker, boot_id())
                except OSError as error:
                    log.warning("syncing every step, since no marker can be written: %s", error)
                    self.sync = True
            try:
                self.env = self._open(max_bytes)
            except lmdb.InvalidError:
                self._set_aside("the file of streams is damaged")
                self.env = self._open(max_bytes)
        self.env.reader_check()

    def _open(self, max_bytes: int) -> lmdb.Environment:
        # LMDB maps its lock file, and on a full disk a sparse one ends the process with SIGBUS.
        if not (lock := self._folder / "lock.mdb").exists():
            write_atomically(lock, bytes(_LOCK_FILE_BYTES))
        return lmdb.open(
            str(self._folder),
            map_size=_map_size(max_bytes),
            sync=self.sync,
            mode=0o700,
            readahead=False,
            max_dbs=5,
            max_spare_txns=1,
        )

    def _set_aside(self, cause: str) -> None:
        log.error("%s, so all streams are lost; cells are not affected", cause)
        with suppress(FileNotFoundError):
            (self._folder / "data.mdb").replace(self._lost)
        self._lost.touch()
        sync_folder(self._folder)
        if self._marker.exists() and self._marker.read_bytes() != boot_id():
            self._marker.unlink()

    def has_loss(self) -> bool:
        return self._lost.exists()

    def forget_loss_before(self, time: float) -> None:
        with suppress(FileNotFoundError):
            if self._lost.stat().st_mtime < time:
                self._lost.unlink()

    def close(self) -> None:
        with locked(self._folder):
            try:
                with suppress(BlockingIOError):  # another worker still writes
                    fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self.env.sync(True)
                    self._marker.unlink(missing_ok=True)
                    sync_folder(self._folder)
            finally:
                self.env.close()
                os.close(self._users)
