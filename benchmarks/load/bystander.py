"""A second key that keeps stepping a stream, and a watch on the server's memory and processor."""

import http.client
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.load.traffic import CELL, MSGPACK, X, tensor

INTERVAL = 0.005  # seconds between its steps
_LONGEST = 120  # seconds, after which it stops by itself


@dataclass
class Observed:
    latencies: list[float] = field(default_factory=list)  # from the time that a step was due
    failures: int = 0
    peak_bytes: int = 0

    def percentile_ms(self, percent: float) -> float:
        return 1e3 * float(np.percentile(self.latencies, percent))


def _with_children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(int(child) for each in lists for child in each.read_text().split())]


def resident_bytes(pid: int) -> int:
    """Of the server and the processes that it started."""
    pages = 0
    with suppress(OSError):  # one may end meanwhile
        for each in _with_children(pid):
            pages += int(Path(f"/proc/{each}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def processor_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _keep_stepping(port: int, pid: int, key: str, cap: int, began, stop) -> Observed:
    observed = Observed()
    headers = {"authorization": f"Bearer {key}", "content-type": MSGPACK}
    body = msgspec.msgpack.encode({"x": tensor(X[:, 0]), "seq": "any"})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    start = time.perf_counter()
    for due in np.arange(start, start + _LONGEST, INTERVAL):
        time.sleep(max(0, due - time.perf_counter()))
        connection.request("POST", f"{CELL}/streams/bystander/step", body, headers)
        reply = connection.getresponse()
        reply.read()
        observed.latencies.append(time.perf_counter() - due)
        observed.failures += reply.status != 200
        observed.peak_bytes = max(observed.peak_bytes, resident_bytes(pid))
        if observed.peak_bytes > cap:  # as a container's limit would
            os.kill(pid, signal.SIGKILL)
            raise MemoryError(f"the server took {observed.peak_bytes} bytes")
        if len(observed.latencies) == 1:
            began.set()
        if len(observed.latencies) % 10 == 0 and stop.is_set():
            break
    return observed


@contextmanager
def watching(port: int, pid: int, key: str, cap: int) -> Iterator[Observed]:
    """What it yields is filled in when the block ends. The server is killed at `cap` bytes."""
    observed = Observed()
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(1) as process:
        began, stop = manager.Event(), manager.Event()
        stepping = process.submit(_keep_stepping, port, pid, key, cap, began, stop)
        began.wait(30)
        try:
            yield observed
        finally:
            stop.set()
            vars(observed).update(vars(stepping.result()))
