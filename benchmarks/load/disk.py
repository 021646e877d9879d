"""What the disk under the temporary folder does, and a server on a slower one.

`python -m benchmarks.load.disk serve ...` is `rnnserve serve ...` with slowed flushes.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SLOW_FLUSH = 0.005  # seconds


def flush_seconds() -> float:
    """The median time to overwrite a page and flush it."""
    times = []
    with tempfile.TemporaryFile() as file:
        for _ in range(50):
            start = time.perf_counter()
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fdatasync(file.fileno())
            times.append(time.perf_counter() - start)
    return median(times)


def bytes_written(pid: int) -> int:
    """By a process and the children that it has waited for, in whole pages."""
    words = Path(f"/proc/{pid}/io").read_text().split()
    return int(words[words.index("write_bytes:") + 1])


def _serve_with_slow_flushes() -> None:
    from rnnserve.cli import app

    flush = os.fdatasync

    def flush_slowly(descriptor: int) -> None:
        end = time.perf_counter() + SLOW_FLUSH
        flush(descriptor)
        time.sleep(max(0.0, end - time.perf_counter()))

    os.fdatasync = flush_slowly  # type: ignore[assignment]
    app(sys.argv[1:], prog_name="rnnserve")


if __name__ == "__main__":
    _serve_with_slow_flushes()
