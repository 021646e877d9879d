"""float32 inference through `Cell.forward`, beside the peers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median

import numpy as np

from benchmarks import peak, shapes
from benchmarks.contenders import PEERS, float32_peers, ours
from benchmarks.options import Options, on_threads
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race

RANDOM_SHAPES = 12
SHARE = "% of peak"


def forward(options: Options) -> Iterator[Table]:
    return _tables("Forward", shapes.FORWARD, options)


def tiny(options: Options) -> Iterator[Table]:
    return _tables("Tiny and odd sizes", shapes.TINY_AND_ODD, options)


def random(options: Options) -> Iterator[Table]:
    drawn = shapes.drawn(options.seed, RANDOM_SHAPES)
    return _tables(f"Shapes drawn from seed {options.seed}", drawn, options)


def ragged(options: Options) -> Iterator[Table]:
    for threads in options.threads:
        rows = [_ragged_row(shape, threads, options) for shape in options.select(shapes.RAGGED)]
        table = Table(on_threads("Rows of unequal length", threads), rows)
        table.summarize("lead")
        table.summarize("cost of a real step")
        yield table


def lead(seconds: dict[str, float], name: str = ours.NAME) -> float:
    """How many times faster `name` is than the fastest float32 peer."""
    return min(seconds[peer] for peer in PEERS if peer in seconds) / seconds[name]


def _tables(title: str, cases: Iterable[Shape], options: Options) -> Iterator[Table]:
    cases = options.select(cases)
    by_name = {str(shape): shape for shape in cases}

    def small(row: Row) -> bool:
        return by_name[row["shape"]].batch <= 4

    def large(row: Row) -> bool:
        return by_name[row["shape"]].batch >= 16

    def large_and_wide(row: Row) -> bool:
        return large(row) and by_name[row["shape"]].hidden_size >= 256

    for threads in options.threads:
        table = Table(on_threads(title, threads), [_row(s, threads, options) for s in cases])
        table.summarize("lead")
        table.summarize("lead", "N ≤ 4", small)
        table.summarize("lead", "N ≥ 16", large)
        table.summarize(SHARE, "N ≥ 16 and K ≥ 256", large_and_wide)
        table.summarize("peak GFLOP/s")
        yield table


def _row(shape: Shape, threads: int, options: Options) -> Row:
    problem = Problem.random(shape)
    contenders = [ours.forward(problem, threads), *float32_peers(problem, threads)]
    check_agreement(contenders)
    peaks = []
    seconds = race(
        shape, contenders, options.seconds, lambda: peaks.append(peak.flops_per_second(threads))
    )
    return {
        "shape": str(shape),
        **microseconds(seconds),
        "lead": lead(seconds),
        SHARE: 100 * shape.flops / seconds[ours.NAME] / median(peaks),
        "peak GFLOP/s": median(peaks) / 1e9,
    }


def _ragged_row(shape: Shape, threads: int, options: Options) -> Row:
    full = Problem.random(shape)
    lengths = np.random.default_rng(0).integers(1, shape.steps, shape.batch, endpoint=True)
    problem = replace(full, lengths=lengths)
    contenders = [ours.forward(problem, threads), *float32_peers(problem, threads)]
    check_agreement(contenders)
    unpadded = replace(ours.forward(full, threads), name="full rows")
    seconds = race(shape, [*contenders, unpadded], options.seconds)
    real = float(lengths.mean()) / shape.steps
    return {
        "shape": str(shape),
        "% real steps": 100 * real,
        **microseconds(seconds),
        "lead": lead(seconds),
        "cost of a real step": seconds[ours.NAME] / (real * seconds[unpadded.name]),
    }
