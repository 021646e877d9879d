"""How many threads a call may use."""

import math
import os
from pathlib import Path

import numpy as np

from rnncell.errors import TensorError

MAX_THREADS = 256


def _quota() -> float:
    """The CPUs that this process's control groups allow."""
    root, limits = Path("/sys/fs/cgroup"), [math.inf]
    try:
        groups = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    own = next((Path(line[4:]) for line in groups if line.startswith("0::/")), Path())
    versions = [[root / group / "cpu.max"] for group in (own, *own.parents)]
    versions.append([root / "cpu" / f"cpu.cfs_{name}_us" for name in ("quota", "period")])
    for files in versions:
        if all(file.exists() for file in files):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                limits.append(int(quota) / int(period))
    return min(limits)


def available_cpus() -> int:
    """The CPUs that affinity and the container's quota allow."""
    return max(1, int(min(os.process_cpu_count() or 1, _quota(), MAX_THREADS)))


def checked(threads: int) -> int:
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise TensorError(f"threads must be an integer from 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)


default = available_cpus()


def get_num_threads() -> int:
    return default


def set_num_threads(threads: int) -> None:
    """Set the threads of every cell that was not given a number of its own."""
    global default
    default = checked(threads)
