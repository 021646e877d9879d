"""Measure how many live Silero VAD streams one core carries, with this client on another.

Each stream sends a frame every 32 ms, and 99% of the replies must come before its next frame is
due. Our steps are committed before they are answered. Silero's files are in RNNSERVE_SHARED/models.
"""

import argparse
import math
import sys
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np

from benchmarks.load import servers, traffic
from benchmarks.load.driver import Traffic, drive, pace
from benchmarks.real_models import SILERO, silero_frames
from benchmarks.table import Row, Table

PERIOD = 0.032  # seconds
CHANGE = 0.05  # in the number of connections, from one trial to the next

Maker = Callable[[int, traffic.Groups, np.ndarray], Traffic]


class Scenario(NamedTuple):
    title: str
    ours: Maker
    baseline: Maker | None
    streams: int = 1  # of each connection


SCENARIOS = {
    "binary": Scenario("a request per frame", traffic.binary, traffic.baseline_binary),
    "websocket": Scenario("a WebSocket per stream", traffic.websocket, None),
    "many": Scenario("64 streams per request", traffic.many, traffic.baseline_many, streams=64),
}
_numbers = count()


def capacity(running: servers.Servers, side: str, make: Maker, streams: int, seconds: float) -> Row:
    """From what the server does flat out, add streams until it lags, or shed until it keeps up."""
    port, x = getattr(running, side), silero_frames()[None, :streams]

    def load(connections: int) -> Traffic:
        groups = [[f"s{next(_numbers)}" for _ in range(streams)] for _ in range(connections)]
        if side == "ours":
            traffic.open_streams(port, groups)
        return make(port, groups, x)

    flat_out = drive(load(max(4, 256 // streams)), 0.5)
    output = traffic.output_in(flat_out.first_body, streams)
    np.testing.assert_allclose(output, running.cell.forward(x).out.ravel(), atol=1e-4)
    connections, best, has_failed = int(flat_out.per_second * PERIOD) + 1, {"streams": 0}, False
    while connections:
        p50, p99 = np.percentile(pace(load(connections), PERIOD, seconds), [50, 99])
        print(f"{side}, {connections * streams} streams: p99 {1e3 * p99:.1f} ms", file=sys.stderr)
        if p99 < PERIOD:
            best = {"streams": connections * streams, "p50 ms": 1e3 * p50, "p99 ms": 1e3 * p99}
        has_failed |= p99 >= PERIOD
        if has_failed and best["streams"]:
            break
        change = math.ceil(connections * CHANGE)
        connections += -change if has_failed else change
    return {f"{side} {name}": figure for name, figure in best.items()}


def compare(scenario: Scenario, running: servers.Servers, seconds: float) -> Row:
    row = {"": scenario.title} | capacity(running, "ours", scenario.ours, scenario.streams, seconds)
    if scenario.baseline:
        row |= capacity(running, "baseline", scenario.baseline, scenario.streams, seconds)
        row["lead"] = row["ours streams"] / row["baseline streams"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.realtime", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(SCENARIOS)}; all by default")
    parser.add_argument("--seconds", type=float, default=3.0, help="of each trial")
    options = parser.parse_args()
    if unknown := set(parts := options.parts or SCENARIOS).difference(SCENARIOS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    cell = SILERO.load()
    with servers.both(servers.core_for_servers(), cell, SILERO.folder) as running:
        rows = [compare(SCENARIOS[part], running, options.seconds) for part in parts]
    print(Table("Real-time Silero VAD streams on one core, with p99 under 32 ms", rows).markdown())


if __name__ == "__main__":
    main()
