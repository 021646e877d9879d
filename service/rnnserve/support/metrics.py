"""What the service counts, and its form for Prometheus."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from rnnserve.support.counters import CAPACITY, WIDTH, Labels, Row, Tallies
from rnnserve.wire.tensors import Array

# A histogram's row is a count for each bound and one for the rest, and ends with the sum.
_SECONDS = 1e-4, 25e-5, 5e-4, 1e-3, 25e-4, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60
_STREAMS = 1, 2, 4, 8, 16, 32, 64, 128

# Only these routes have a latency for each cell: a histogram is 19 lines of the text.
_RUN_A_MODEL = {"forward", "backward", "step", "step_many", "socket_step", "infer"}

_RESERVED = 1024  # rows kept for those without a cell, which are routes times statuses at most


class Metrics:
    def __init__(self, folder: Path | None, cells: Container[str]) -> None:
        """Only `cells` become labels, so that callers cannot make up new series."""
        self._tallies, self._cells = Tallies(folder), cells
        self._rows = self._tallies.rows

    def request(self, cell: str, route: str, status: int, seconds: float) -> None:
        labels = "request", cell, route, str(status)
        row = self._rows.get(labels) or self._row(labels)
        row[bisect_left(_SECONDS, seconds)] += 1
        row[-1] += seconds

    def batch(self, cell: str, streams: int) -> None:
        row = self._rows.get(("batch", cell)) or self._row(("batch", cell))
        row[bisect_left(_STREAMS, streams)] += 1
        row[-1] += streams

    def queues(self, steps: Mapping[str, int], jobs: int) -> None:
        for labels, row in self._rows.items():
            if labels[0] == "steps":
                row[0] = 0
        for cell, count in steps.items():
            self._row(("steps", cell))[0] += count
        self._row(("jobs", ""))[0] = jobs

    def text(self, streams: Mapping[str, int]) -> bytes:
        """All workers' figures, with the open streams of each cell, which the store counts."""
        totals: dict[Labels, Array] = defaultdict(lambda: np.zeros(WIDTH))
        for labels, numbers in self._tallies.of_all_workers():
            totals[labels] += numbers
            if labels[0] == "request":
                _, cell, route, _ = labels
                totals["latency", cell if route in _RUN_A_MODEL else "", route] += numbers
        registry = CollectorRegistry()
        registry.register(_Snapshot(totals, streams))
        return generate_latest(registry)

    def close(self) -> None:
        self._tallies.close()

    def _row(self, labels: Labels) -> Row:
        if row := self._rows.get(labels):
            return row
        kind, cell, *rest = labels
        if cell and (cell not in self._cells or len(self._rows) >= CAPACITY - _RESERVED):
            return self._row((kind, "", *rest))
        return self._tallies.add(labels)


class _Snapshot:
    def __init__(self, totals: Mapping[Labels, Array], streams: Mapping[str, int]) -> None:
        self._totals, self._streams = totals, streams

    def collect(self) -> Iterable[Metric]:
        by_cell, by_route = ["cell"], ["cell", "route"]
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
        for (kind, *labels), row in sorted(self._totals.items()):
            match kind:
                case "request":
                    requests.add_metric(labels, row[:-1].sum())
                case "latency":
                    latency.add_metric(labels, _buckets(_SECONDS, row), row[-1])
                case "batch":
                    batch.add_metric(labels, _buckets(_STREAMS, row), row[-1])
                case "jobs":
                    jobs.add_metric([], row[0])
        for cell, count in self._streams.items():
            steps.add_metric([cell], self._totals.get(("steps", cell), [0])[0])
            streams.add_metric([cell], count)
        return requests, latency, batch, steps, jobs, streams


def _buckets(bounds: tuple[float, ...], row: Array) -> list[tuple[str, float]]:
    names = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(names, accumulate(row), strict=False))
