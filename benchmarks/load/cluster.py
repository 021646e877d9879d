"""Measure what a step of an LSTM 128 costs a replica, the store and the proxy.

The replica has one core. Redis and HAProxy, configured as in deploy/, share another with this
client. The store's log goes to the temporary folder, so point TMPDIR at the disk that matters.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import redis

from benchmarks.load import disk, servers, traffic
from benchmarks.load.driver import Traffic, drive
from benchmarks.table import Row, Table
from rnnserve.stores import open_store
from rnnserve.stores.addresses import address_of
from rnnserve.stores.streams import Commit
from rnnserve.streams.batching.sizes import MAX_ROWS
from rnnserve.support.settings import Settings

DEPLOY = Path(__file__).parents[2] / "deploy"
CONNECTIONS = 64
GROUP = traffic.X.shape[1]  # the streams of a many-stream request
FRAMES = 1, 8  # of a step. A checkpoint is smallest after one, and largest after more.
WRITERS = 8  # workers that the store is measured alone against


class Cluster(NamedTuple):
    port: int  # the proxy's
    url: str  # the store's
    store: redis.Redis
    pids: dict[str, int]


def _answers(store: redis.Redis) -> bool:
    with suppress(redis.ConnectionError):
        return bool(store.ping())
    return False


@contextmanager
def running(replica_core: int, other_core: int) -> Iterator[Cluster]:
    front, back, store_port = (servers.free_port() for _ in range(3))
    store = redis.Redis.from_url(url := f"redis://127.0.0.1:{store_port}")
    with ExitStack() as stack:

        def start(core: int, is_ready: Callable[[], bool], *command: object, **env: str) -> int:
            return stack.enter_context(servers.program(core, list(command), is_ready, **env))

        folder = stack.enter_context(tempfile.TemporaryDirectory())
        where = "--bind", "127.0.0.1", "--port", store_port, "--dir", folder
        serve = sys.executable, "-m", "rnnserve", "serve", "--store", url, "--port", back
        proxy = "haproxy", "-db", "-f", DEPLOY / "haproxy.cfg"
        addresses = dict.fromkeys(["REPLICA_1", "REPLICA_2"], f"127.0.0.1:{back}")
        addresses["LISTEN"] = f"127.0.0.1:{front}"
        pids = {
            "store": start(
                other_core, lambda: _answers(store), "redis-server", DEPLOY / "redis.conf", *where
            ),
            "replica": start(replica_core, lambda: servers.is_ready(back), *serve),
            "proxy": start(other_core, lambda: servers.is_ready(front), *proxy, **addresses),
        }
        servers.upload(front, servers.lstm())
        yield Cluster(front, url, store, pids)


def _counters(cluster: Cluster) -> dict[str, float]:
    counters = {}
    for name, pid in cluster.pids.items():
        # User and system time, with that of the children that have rewritten the store's log.
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        counters[f"{name} µs"] = 1e6 * sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
    return counters | {"disk bytes": disk.bytes_written(cluster.pids["store"])}


def _per_step(cluster: Cluster, before: dict[str, float], steps: int) -> Row:
    return {name: (value - before[name]) / steps for name, value in _counters(cluster).items()}


def through_proxy(cluster: Cluster, load: Traffic, streams: int, seconds: float) -> Row:
    drive(load, 0.2)
    before = _counters(cluster)
    run = drive(load, seconds)
    p50, p99 = map(float, np.percentile(run.latencies, [50, 99]) * 1e3)
    costs = _per_step(cluster, before, streams * len(run.latencies))
    return {"steps/s": streams * run.per_second, "p50 ms": p50, "p99 ms": p99} | costs


def in_turns(port: int, ids: list[str], frames: int) -> Traffic:
    """Many-stream requests that go round all these streams, and have done so once."""
    groups = [ids[i : i + GROUP] for i in range(0, len(ids), GROUP)]
    load = traffic.many(port, groups, traffic.X.repeat(frames, 0))
    shares = [load.requests[c::CONNECTIONS] for c in range(CONNECTIONS)]
    drive(load._replace(requests=[map(next, share) for share in shares]), float("inf"))
    return load._replace(requests=[map(next, cycle(share)) for share in shares])


async def store_alone(cluster: Cluster, ids: list[str], seconds: float) -> Row:
    """Full batches are read and committed as they are, as fast as the store takes them."""
    addresses = [address_of(id, "") for id in ids]
    batches = [addresses[i : i + MAX_ROWS] for i in range(0, len(ids), MAX_ROWS)]

    async def write(share: list[list[str]]) -> int:
        steps = 0
        for batch in cycle(share):
            if time.perf_counter() > start + seconds:
                break
            headers = await store.read_headers("lstm", batch)
            commit = Commit(batch, headers, headers, [pieces[address] for address in batch])
            steps += len(batch) - len(await store.commit_streams("lstm", commit))
        return steps

    async with open_store(Settings(store=cluster.url)) as store:
        pieces = {}
        for batch in batches:
            for address, record in zip(batch, await store.read_streams("lstm", batch), strict=True):
                pieces[address] = record.pieces[-1]
        before, start = _counters(cluster), time.perf_counter()
        steps = sum(await asyncio.gather(*(write(batches[w::WRITERS]) for w in range(WRITERS))))
        rate = steps / (time.perf_counter() - start)
    costs = _per_step(cluster, before, steps)
    return {"steps/s": rate} | {name: costs[name] for name in ("store µs", "disk bytes")}


def singly(cluster: Cluster, seconds: float) -> Iterator[Row]:
    for title, make, connections in (
        ("a lone client", traffic.binary, 1),
        ("one step per request", traffic.binary, CONNECTIONS),
        ("WebSocket", traffic.websocket, CONNECTIONS),
    ):
        ids = [[f"{make.__name__}{connections}-{c}"] for c in range(connections)]
        traffic.open_streams(cluster.port, ids)
        costs = through_proxy(cluster, make(cluster.port, ids), 1, seconds)
        yield {"": title, "frames": 1} | costs


def together(cluster: Cluster, frames: int, groups: int, seconds: float) -> Iterator[Row]:
    ids = [f"crowd{frames}-{i}" for i in range(groups * GROUP)]
    empty = cluster.store.info("memory")["used_memory"]
    traffic.open_streams(cluster.port, [ids[c::CONNECTIONS] for c in range(CONNECTIONS)])
    costs = through_proxy(cluster, in_turns(cluster.port, ids, frames), GROUP, seconds)
    yield {"": f"{GROUP} streams per request", "frames": frames} | costs
    size = (cluster.store.info("memory")["used_memory"] - empty) // len(ids)
    mine = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(cluster.pids["replica"]))  # which is idle now
    costs = asyncio.run(store_alone(cluster, ids, seconds))
    os.sched_setaffinity(0, mine)
    yield {"": "the store alone", "frames": frames} | costs | {"bytes kept": size}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.cluster", description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="of each row")
    parser.add_argument("--streams", type=int, default=100_000, help="open at the end, at least")
    options = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("it needs two cores")
    os.sched_setaffinity(0, {cores[-1]})
    groups = max(CONNECTIONS, -(-options.streams // GROUP // len(FRAMES)))
    with running(cores[0], cores[-1]) as cluster:
        rows = list(singly(cluster, options.seconds))
        for frames in FRAMES:
            rows += together(cluster, frames, groups, options.seconds)
    print(Table("The cost of one stream's step of an LSTM 128", rows).markdown())


if __name__ == "__main__":
    main()
