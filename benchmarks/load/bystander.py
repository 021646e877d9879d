"""A second key that keeps stepping, and a watch on the server's memory and processor time."""

import asyncio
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
import uvloop

from benchmarks.load.overload import Crowd
from benchmarks.load.traffic import CELL, MSGPACK, X, http_request, tensor

INTERVAL = 0.005  # seconds between its steps
STREAMS = [f"modest{number}" for number in range(32)]
_LONGEST = 120  # seconds, after which it stops by itself


@dataclass
class Observed:
    latencies: list[float] = field(default_factory=list)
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


async def _keep_stepping(port: int, pid: int, key: str, cap: int, began, stop) -> Observed:
    """Each step is sent when it is due, on another connection if the earlier ones are busy."""
    body = msgspec.msgpack.encode({"x": tensor(X[:, 0]), "seq": "any"})

    def request(connection: int) -> bytes:
        path = f"{CELL}/streams/{STREAMS[connection % len(STREAMS)]}/step"
        return http_request(path, MSGPACK, body, more=f"Authorization: Bearer {key}\r\n")

    crowd = Crowd(port, request)
    await crowd.call()
    began.set()
    peak = 0
    start = time.perf_counter()
    async with asyncio.TaskGroup() as calls:
        for number in range(int(_LONGEST / INTERVAL)):
            await asyncio.sleep(start + number * INTERVAL - time.perf_counter())
            calls.create_task(crowd.call())
            peak = max(peak, resident_bytes(pid))
            if peak > cap:  # as a container's limit would
                os.kill(pid, signal.SIGKILL)
                raise MemoryError(f"the server took {peak} bytes")
            if number % 10 == 0 and stop.is_set():
                break
    latencies = [latency for _, _, latency in crowd.answers]
    return Observed(latencies, sum(status != 200 for _, status, _ in crowd.answers), peak)


def _observe(*args) -> Observed:
    return uvloop.run(_keep_stepping(*args))


@contextmanager
def watching(port: int, pid: int, key: str, cap: int) -> Iterator[Observed]:
    """What it yields is filled in when the block ends. The server is killed at `cap` bytes."""
    observed = Observed()
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(1) as process:
        began, stop = manager.Event(), manager.Event()
        stepping = process.submit(_observe, port, pid, key, cap, began, stop)
        began.wait(30)
        try:
            yield observed
        finally:
            stop.set()
            vars(observed).update(vars(stepping.result()))
