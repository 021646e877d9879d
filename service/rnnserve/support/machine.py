"""How much memory this process and its children may take."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePath


@cache
def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of the container if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files(root):
        if file.exists():
            text = file.read_text().strip()
            if text.isdigit():  # or it is "max"
                limits.append(int(text))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """Those of this process's control group and of the groups above it, in either version."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = PurePath(path.lstrip("/"))
        for group in own, *own.parents:
            if not controllers:
                yield root / "sys/fs/cgroup" / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes"
