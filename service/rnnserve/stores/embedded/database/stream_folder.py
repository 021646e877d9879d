"""The folder of streams, and what its files say about them."""

import subprocess
import sys
from pathlib import Path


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
        self.unsynced = path / "unsynced"  # see `missed_flushes`
        self.checked = path / "checked"  # as old as the latest check of `data`
        self.lost = path / "lost.mdb"  # as old as the latest loss of streams that cannot be named

    def was_used(self) -> bool:
        return self.data.exists() or self.lock.exists()

    def missed_flushes(self) -> bool:
        """With --no-sync, the first release named the boot during which it left out LMDB's flushes.

        A power cut may then mix old and new pages in ways that no check finds.
        """
        return self.unsynced.exists() and self.unsynced.read_bytes() != boot_id()
