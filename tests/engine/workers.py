"""Making sure that a test of threads has really used them."""

import time

from rnncell.cpu.runtime.pool import POOL


def until_workers_help(seconds=60):
    """Repeat a loop's body until a worker has run a part within it, and fail if none does.

    A caller takes back the parts that no worker claims, so on a busy machine a call with several
    threads may run on one.
    """
    before = POOL.parts_done
    deadline = time.monotonic() + seconds
    while POOL.parts_done == before:
        assert time.monotonic() < deadline, "no worker ran a part"
        yield
