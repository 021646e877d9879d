"""The folder of streams, and what its files say about them.

Without a flush at each commit, the LMDB file survives its process, but a power cut may mix old and
new pages in ways that no check finds. So a marker names the boot during which it is written that
way. A file that another boot left marked is never read.
"""

import subprocess
import sys
from pathlib import Path

from rnncell.model.weights.files import flush, write_atomically


def boot_id() -> bytes:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"])
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


class StreamFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = path / "data.mdb"
        self.lock = path / "lock.mdb"  # LMDB's, which is made after `data`
        self.users = path / "users"  # for the `Presence` of those that have `data` open
        self.unsynced = path / "unsynced"  # the marker
        self.checked = path / "checked"  # as old as the latest check of `data`
        self.lost = path / "lost.mdb"  # as old as the latest loss of streams that cannot be named

    def was_used(self) -> bool:
        return self.data.exists() or self.lock.exists()

    def missed_flushes(self) -> bool:
        return self.unsynced.exists() and self.unsynced.read_bytes() != boot_id()

    def mark_unsynced(self) -> None:
        write_atomically(self.unsynced, boot_id())

    def flush(self) -> None:
        """Put on the disk what was written without flushes, and remove the marker."""
        if self.unsynced.exists():
            flush(self.data)
            self.unsynced.unlink()
            flush(self.path)
