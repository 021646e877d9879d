"""Measure steps of stored streams, with the server on one core and this client on another.

Unless a table says otherwise, each of our steps is on the disk before it is answered. That is the
disk of the temporary folder, so point TMPDIR at the one that matters. GTCRN's and Silero's files
are in RNNSERVE_SHARED/models.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import rnncell
from benchmarks import real_models
from benchmarks.load import cluster, disk, realtime, servers, traffic
from benchmarks.load.driver import Run, Traffic, drive, pace
from benchmarks.table import Row, Table

Maker = Callable[[int, traffic.Groups], Traffic]


class Scenario(NamedTuple):
    title: str
    ours: Maker
    baseline: Maker
    connections: int = 64
    streams: int = 1  # of each request


SCENARIOS = {
    "binary": Scenario("one step per request, binary", traffic.binary, traffic.baseline_binary),
    "json": Scenario("one step per request, JSON", traffic.text, traffic.baseline_text),
    "typed-json": Scenario(
        "JSON (baseline: with a response model)",
        traffic.text,
        partial(traffic.baseline_text, route="typed-json"),
    ),
    "websocket": Scenario(
        "WebSocket (baseline: binary)", traffic.websocket, traffic.baseline_binary
    ),
    "v2": Scenario("/v2 sequences, binary", traffic.sequences, traffic.baseline_binary),
    "many": Scenario("64 streams per request", traffic.many, traffic.baseline_many, streams=64),
    "lone": Scenario("a lone client, binary", traffic.binary, traffic.baseline_binary, 1),
}
UNSYNCED = "binary", "websocket", "many", "lone"  # the scenarios that also run with --no-sync
CROWD = 100_000
GROUPS = 16  # of 64 streams each, for GTCRN's bytes and for Silero
GTCRN_FRAMES = 144  # of each stream: four checkpoints, and twice round the journal
JOURNAL_FRAMES = 300  # of each of as many LSTM streams: once round the journal


def _figures(name: str, runs: list[Run], streams: int = 1) -> Row:
    p50, p99 = np.percentile(np.concatenate([run.latencies for run in runs]), [50, 99]) * 1e3
    rate = streams * median(run.per_second for run in runs)
    return {f"{name} steps/s": rate, f"{name} p50 ms": float(p50), f"{name} p99 ms": float(p99)}


def _alternating(sides: list[Traffic], options: argparse.Namespace) -> list[list[Run]]:
    rounds = [[drive(side, options.seconds) for side in sides] for _ in range(options.rounds)]
    return [list(runs) for runs in zip(*rounds, strict=True)]


def _race(
    title: str,
    sides: list[Traffic],
    expected: np.ndarray,
    streams: int,
    options: argparse.Namespace,
) -> Row:
    for side in sides:  # warms it up too
        output = traffic.output_in(drive(side, options.seconds).first_body, expected.size)
        np.testing.assert_allclose(output, expected.ravel(), atol=1e-5)
    ours, baseline = _alternating(sides, options)
    row = {"": title} | _figures("ours", ours, streams) | _figures("baseline", baseline, streams)
    row["lead"] = row["ours steps/s"] / row["baseline steps/s"]
    return row | {"flush ms": 1e3 * disk.flush_seconds()}


def _groups(prefix: str, connections: int, streams: int) -> traffic.Groups:
    return [[f"{prefix}-{c}-{s}" for s in range(streams)] for c in range(connections)]


def _drive_frames(load: Traffic, frames: int) -> Run:
    requests = [islice(each, frames) for each in load.requests]
    return drive(load._replace(requests=requests), float("inf"))


def _warm_journal(port: int) -> None:
    """Go round it once. Until then its file grows, which makes each write and flush slower."""
    groups = _groups("warm", GROUPS, 64)
    traffic.open_streams(port, groups)
    _drive_frames(traffic.many(port, groups), JOURNAL_FRAMES)


def compare(part: str, running: servers.Servers, options: argparse.Namespace) -> Row:
    title, make_ours, make_baseline, connections, streams = SCENARIOS[part]
    groups = _groups(f"{part}-{running.ours}", connections, streams)
    traffic.open_streams(running.ours, groups)
    sides = [make_ours(running.ours, groups), make_baseline(running.baseline, groups)]
    return _race(title, sides, running.cell.forward(traffic.X[:, :streams]).y, streams, options)


def unsynced(core: int, running: servers.Servers, options: argparse.Namespace) -> Table:
    with servers.ours(core, running.cell, "--no-sync") as port:
        _warm_journal(port)
        rows = [compare(part, running._replace(ours=port), options) for part in UNSYNCED]
    for row in rows:
        del row["flush ms"]
    return Table("LSTM 128 with --no-sync", rows)


def _model_file(path: str) -> Path:
    return Path(os.environ[real_models.VARIABLE], "models", path)


def gtcrn(core: int, options: argparse.Namespace) -> Iterator[Table]:
    file = _model_file("gtcrn/gtcrn.onnx")
    graph = rnncell.Graph(file)
    x = np.random.default_rng(2).standard_normal((1, 64, 514), np.float32)
    expected = graph.stream().step(x[:, 0])
    groups = _groups("one", 64, 1)
    written = {}
    with servers.process(core) as (port, pid, _), servers.baseline(core, file) as baseline:
        servers.upload(port, graph)
        traffic.open_streams(port, groups)
        sides = [traffic.binary(port, groups, x), traffic.baseline_binary(baseline, groups, x)]
        row = _race("one step per request, binary", sides, expected, 1, options)
        yield Table("GTCRN on 64 connections, beside FastAPI and ONNX Runtime", [row])
        written["embedded"] = _bytes_per_step(port, pid, x)
    (own_core,) = os.sched_getaffinity(0)
    with cluster.running(core, own_core) as shared:
        servers.upload(shared.port, graph)
        written["Redis"] = _bytes_per_step(shared.port, shared.pids["store"], x)
    rows = [
        {"store": store, "bytes a step": size, "times its input": size / x[0, 0].nbytes}
        for store, size in written.items()
    ]
    yield Table(f"Bytes written for {64 * GROUPS:,} GTCRN streams, in batches of 64", rows)


def _bytes_per_step(port: int, pid: int, x: np.ndarray) -> float:
    groups = _groups("many", GROUPS, 64)
    traffic.open_streams(port, groups)
    before = disk.bytes_written(pid)
    run = _drive_frames(traffic.many(port, groups, x), GTCRN_FRAMES)
    return (disk.bytes_written(pid) - before) / (64 * len(run.latencies))


def slow_disk(core: int, options: argparse.Namespace) -> Table:
    """Silero's own file, whose streams each send a frame every 32 ms."""
    descriptor = {"shapes": {"input": [1, 576], "state": [2, 1, 128]}, "constants": {"sr": 16_000}}
    graph = rnncell.Graph(_model_file("silero_vad/silero_vad.onnx"), descriptor)
    rows = []
    with servers.process(core, main="benchmarks.load.disk") as (port, _, _):
        servers.upload(port, graph)
        for streams in 64, 16:
            groups = _groups(str(streams), 64 * GROUPS // streams, streams)
            traffic.open_streams(port, groups)
            load = traffic.many(port, groups, real_models.silero_frames()[None, :streams])
            drive(load, 0.2)
            latencies = pace(load, realtime.PERIOD, options.rounds * options.seconds)
            p50, p99 = map(float, np.percentile(latencies, [50, 99]) * 1e3)
            rows.append({"streams a request": streams, "p50 ms": p50, "p99 ms": p99})
    title = f"{64 * GROUPS:,} real-time Silero streams, with flushes slowed to 5 ms"
    return Table(title, rows)


def crowd(core: int, few: servers.Servers, options: argparse.Namespace) -> Table:
    """A second server holds many streams, and is stepped on some that lie far apart, or on all."""
    everyone = [[f"crowd-{c}-{s}" for s in range(-(-CROWD // 64))] for c in range(64)]
    some = [ids[:1] for ids in everyone]
    with servers.ours(core, few.cell) as port:
        traffic.open_streams(few.ours, some)
        traffic.open_streams(port, everyone)
        cases = {
            "64 open": traffic.binary(few.ours, some),
            f"{CROWD:,} open, 64 stepped": traffic.binary(port, some),
            f"{CROWD:,} open, all stepped": traffic.binary(port, [ids[1:] for ids in everyone]),
        }
        results = _alternating(list(cases.values()), options)
    rows = [{"streams": c} | _figures("ours", runs) for c, runs in zip(cases, results, strict=True)]
    for row in rows:
        row["time per step"] = rows[0]["ours steps/s"] / row["ours steps/s"]
    return Table("One step per request, binary, by the number of streams", rows)


def _tables(parts: list[str], options: argparse.Namespace) -> Iterator[Table]:
    core = servers.core_for_servers()
    if not {"gtcrn", "slow-disk"}.issuperset(parts):
        with servers.running(core) as running:
            _warm_journal(running.ours)
            if rows := [compare(part, running, options) for part in parts if part in SCENARIOS]:
                yield Table("LSTM 128 on 64 connections, beside FastAPI and ONNX Runtime", rows)
            if "no-sync" in parts:
                yield unsynced(core, running, options)
            if "crowd" in parts:
                yield crowd(core, running, options)
    if "gtcrn" in parts:
        yield from gtcrn(core, options)
    if "slow-disk" in parts:
        yield slow_disk(core, options)


def main() -> None:
    known = [*SCENARIOS, "no-sync", "crowd", "gtcrn", "slow-disk"]
    parser = argparse.ArgumentParser("python -m benchmarks.load.steps", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round")
    parser.add_argument("--rounds", type=int, default=3, help="for each server, in turns")
    options = parser.parse_args()
    parts = options.parts or known
    unknown = set(parts).difference(known)
    if unknown:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for table in _tables(parts, options):
        print(table.markdown(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
