"""Measure live streams of an LSTM 128, with the server on one core and this client on another.

Settings are the defaults, so each of our steps is on the disk before it is answered.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.load import servers, traffic
from benchmarks.load.driver import Run, Traffic, drive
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
CROWD = 100_000


def _figures(name: str, runs: list[Run], streams: int = 1) -> Row:
    p50, p99 = np.percentile(np.concatenate([run.latencies for run in runs]), [50, 99]) * 1e3
    rate = streams * median(run.per_second for run in runs)
    return {f"{name} steps/s": rate, f"{name} p50 ms": float(p50), f"{name} p99 ms": float(p99)}


def _alternating(sides: list[Traffic], options: argparse.Namespace) -> list[list[Run]]:
    rounds = [[drive(side, options.seconds) for side in sides] for _ in range(options.rounds)]
    return [list(runs) for runs in zip(*rounds, strict=True)]


def compare(part: str, running: servers.Servers, options: argparse.Namespace) -> Row:
    title, make_ours, make_baseline, connections, streams = SCENARIOS[part]
    groups = [[f"{part}-{c}-{s}" for s in range(streams)] for c in range(connections)]
    traffic.open_streams(running.ours, groups)
    sides = [make_ours(running.ours, groups), make_baseline(running.baseline, groups)]
    expected = running.cell.forward(traffic.X[:, :streams]).y.ravel()
    for side in sides:  # warms it up too
        output = traffic.output_in(drive(side, 0.1).first_body, expected.size)
        np.testing.assert_allclose(output, expected, atol=1e-5)
    ours, baseline = _alternating(sides, options)
    row = {"": title} | _figures("ours", ours, streams) | _figures("baseline", baseline, streams)
    return row | {"lead": row["ours steps/s"] / row["baseline steps/s"]}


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


def main() -> None:
    known = [*SCENARIOS, "crowd"]
    parser = argparse.ArgumentParser("python -m benchmarks.load.steps", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round")
    parser.add_argument("--rounds", type=int, default=3, help="for each server, in turns")
    parser.add_argument("--no-sync", action="store_true", help="do not wait for the disk")
    options = parser.parse_args()
    if options.no_sync:
        os.environ["RNNSERVE_SYNC"] = "0"  # which our servers inherit
    parts = options.parts or known
    unknown = set(parts).difference(known)
    if unknown:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    core = servers.core_for_servers()
    with servers.running(core) as running:
        if rows := [compare(part, running, options) for part in parts if part in SCENARIOS]:
            title = "LSTM 128 on 64 connections, beside FastAPI and ONNX Runtime"
            print(Table(title, rows).markdown(), end="\n\n")
        if "crowd" in parts:
            print(crowd(core, running, options).markdown())


if __name__ == "__main__":
    main()
