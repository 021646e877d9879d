"""What the service counts, and its form for Prometheus.

Each series is a row of `Counters`, whose first label says what it is:

    request CELL ROUTE STATUS   a histogram of seconds
    batch CELL                  a histogram of streams
    steps CELL, live CELL, jobs a gauge, in the row's first number
    usage                       the gauges of a `WorkerUsage`

A histogram's row has a count for each bound, then one for larger values. It ends with the sum.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from rnnserve.support.counters import CAPACITY, WIDTH, Counters, Labels, Row
from rnnserve.wire.tensors import Array

_LATENCY_BOUNDS = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025,
    0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60,
)  # fmt: skip
_BATCH_BOUNDS = 1, 2, 4, 8, 16, 32, 64, 128

# Only these routes have a latency for each cell: a histogram is 19 lines of the text.
_RUN_A_MODEL = {
    "forward",
    "backward",
    "step",
    "step_many",
    "socket_step",
    "live_step",
    "infer",
    "generate",
    "stream_generate",
}

# Kept for the series without a cell, of which there is at most one for each route and status.
_RESERVED_ROWS = 1024


_USAGE = "usage", ""


class WorkerUsage(NamedTuple):
    """Of one worker, or the sum of all. Memory is in bytes."""

    memory_limit: int
    memory_weights: int
    memory_requests: int
    memory_states: int
    connections: int
    workers: int = 1

    @classmethod
    def from_row(cls, row: Array) -> Self:
        return cls(*map(int, row[: len(cls._fields)]))


class StoreFigures(NamedTuple):
    """The same for all that share the store."""

    streams: Mapping[str, int]  # of each cell
    versions: Sequence[tuple[str, str, str]] = ()  # a cell, a version, and its role
    nbytes: int | None = None


class Metrics:
    def __init__(self, folder: Path | None, cells: Container[str]) -> None:
        """Only `cells` become labels, so that callers cannot make up new series."""
        self._cells = cells
        self._counters = Counters(folder)
        self._rows = self._counters.rows

    def request(self, cell: str, route: str, status: int, seconds: float) -> None:
        labels = "request", cell, route, str(status)
        row = self._row(labels)
        row[bisect_left(_LATENCY_BOUNDS, seconds)] += 1
        row[-1] += seconds

    def batch(self, cell: str, streams: int) -> None:
        row = self._row(("batch", cell))
        row[bisect_left(_BATCH_BOUNDS, streams)] += 1
        row[-1] += streams

    def queues(self, steps: Mapping[str, int], jobs: int, live: Mapping[str, int]) -> None:
        for labels, row in self._rows.items():
            if labels[0] in ("steps", "live"):
                row[0] = 0
        for kind, counts in ("steps", steps), ("live", live):
            for cell, count in counts.items():
                self._row((kind, cell))[0] += count
        self._row(("jobs", ""))[0] = jobs

    def usage(self, usage: WorkerUsage) -> None:
        row = self._row(_USAGE)
        for position, number in enumerate(usage):
            row[position] = number

    def total_usage(self) -> WorkerUsage:
        return WorkerUsage.from_row(self._totals()[_USAGE])

    def text(self, store: StoreFigures) -> bytes:
        """All workers' figures, and the store's."""
        registry = CollectorRegistry()
        registry.register(_Snapshot(self._totals(), store))
        return generate_latest(registry)

    def close(self) -> None:
        self._counters.close()

    def _totals(self) -> dict[Labels, Array]:
        totals: dict[Labels, Array] = defaultdict(lambda: np.zeros(WIDTH))
        for labels, numbers in self._counters.of_all_workers():
            totals[labels] += numbers
            if labels[0] == "request":
                _, cell, route, _ = labels
                if route not in _RUN_A_MODEL:
                    cell = ""
                totals["latency", cell, route] += numbers
        return totals

    def _row(self, labels: Labels) -> Row:
        """The series' row. An unknown cell, or a new one when rows run out, counts as no cell."""
        row = self._rows.get(labels)
        if row is not None:
            return row
        kind, cell, *rest = labels
        is_full = len(self._rows) >= CAPACITY - _RESERVED_ROWS
        if cell and (is_full or cell not in self._cells):
            return self._row((kind, "", *rest))
        return self._counters.add(labels)


class _Snapshot:
    """A Prometheus collector of totals that were read already."""

    def __init__(self, totals: Mapping[Labels, Array], store: StoreFigures) -> None:
        self._totals = totals
        self._store = store

    def collect(self) -> Iterable[Metric]:
        return *self._traffic(), *self._usage(), *self._contents_of_store()

    def _usage(self) -> Iterable[Metric]:
        usage = WorkerUsage.from_row(self._totals[_USAGE])
        gauges = (
            ("memory_limit_bytes", "The workers' memory budgets.", usage.memory_limit),
            ("memory_weights_bytes", "Held by loaded versions.", usage.memory_weights),
            ("memory_requests_bytes", "Reserved by requests.", usage.memory_requests),
            ("memory_states_bytes", "Held by cached states of streams.", usage.memory_states),
            ("connections", "Open connections, WebSockets included.", usage.connections),
            ("workers", "Worker processes.", usage.workers),
        )
        return [GaugeMetricFamily(f"rnnserve_{name}", text, value) for name, text, value in gauges]

    def _contents_of_store(self) -> Iterable[Metric]:
        versions = GaugeMetricFamily(
            "rnnserve_version_info",
            "1 for each stored version.",
            labels=["cell", "version", "role"],
        )
        for labels in self._store.versions:
            versions.add_metric(labels, 1)
        size = GaugeMetricFamily("rnnserve_store_bytes", "The store's size.", self._store.nbytes)
        return versions, size

    def _traffic(self) -> Iterable[Metric]:
        by_cell = ["cell"]
        by_route = ["cell", "route"]
        requests = CounterMetricFamily(
            "rnnserve_requests", "Requests and WebSocket messages.", labels=[*by_route, "status"]
        )
        latency = HistogramMetricFamily(
            "rnnserve_request_duration_seconds", "From arrival to reply.", labels=by_route
        )
        batch = HistogramMetricFamily(
            "rnnserve_batch_size", "Streams that were stepped together.", labels=by_cell
        )
        steps = GaugeMetricFamily("rnnserve_queued_steps", "Steps under way.", labels=by_cell)
        jobs = GaugeMetricFamily("rnnserve_queued_jobs", "Large requests under way.")
        streams = GaugeMetricFamily("rnnserve_streams", "Open streams.", labels=by_cell)
        live = GaugeMetricFamily("rnnserve_live_streams", "Open live sockets.", labels=by_cell)
        for (kind, *labels), row in sorted(self._totals.items()):
            match kind:
                case "request":
                    requests.add_metric(labels, row[:-1].sum())
                case "latency":
                    latency.add_metric(labels, _buckets(_LATENCY_BOUNDS, row), row[-1])
                case "batch":
                    batch.add_metric(labels, _buckets(_BATCH_BOUNDS, row), row[-1])
                case "live":
                    live.add_metric(labels, row[0])
                case "jobs":
                    jobs.add_metric([], row[0])
        for cell, count in self._store.streams.items():
            queued = self._totals.get(("steps", cell))
            steps.add_metric([cell], 0 if queued is None else queued[0])
            streams.add_metric([cell], count)
        return requests, latency, batch, steps, jobs, streams, live


def _buckets(bounds: tuple[float, ...], row: Array) -> list[tuple[str, float]]:
    """Each of Prometheus' buckets counts all the values up to its bound."""
    names = [str(float(bound)) for bound in bounds] + ["+Inf"]
    return list(zip(names, accumulate(row), strict=False))
