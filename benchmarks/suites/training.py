"""Forward plus backward beside PyTorch: the time, and the memory kept between the two."""

from collections.abc import Iterator

import rnncell
from benchmarks import shapes
from benchmarks.contenders import ours, pytorch
from benchmarks.options import Options, on_threads
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.suites.forward import lead
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race


def training(options: Options) -> Iterator[Table]:
    cases = options.select(shapes.TRAINING)
    for threads in options.threads:
        rows = [_time(shape, threads, options) for shape in cases]
        table = Table(on_threads("Forward and backward", threads), rows)
        table.summarize("lead")
        table.summarize("lead", "LSTM", lambda row: row["shape"].startswith("lstm"))
        table.summarize("lead", "GRU and RNN", lambda row: not row["shape"].startswith("lstm"))
        yield table
    table = Table("Memory kept for backward", [_memory(shape) for shape in cases])
    table.summarize("share of PyTorch's")
    yield table


def _time(shape: Shape, threads: int, options: Options) -> Row:
    problem = Problem.random(shape)
    contenders = [ours.training(problem, threads), *pytorch.training(problem, threads)]
    check_agreement(contenders)
    seconds = race(shape, contenders, options.seconds)
    return {
        "shape": str(shape),
        **microseconds(seconds),
        "lead": lead(seconds),
        "GFLOP/s": 3 * shape.flops / seconds[ours.NAME] / 1e9,
    }


def _memory(shape: Shape) -> Row:
    problem = Problem.random(shape)
    workspace = rnncell.Cell(shape.descriptor).workspace_size(steps=shape.steps, batch=shape.batch)
    kept, saved = workspace + problem.x.nbytes, pytorch.saved_bytes(problem)
    return {
        "shape": str(shape),
        f"{ours.NAME} KiB": kept / 1024,
        f"{pytorch.NAME} KiB": saved / 1024,
        "share of PyTorch's": kept / saved,
    }
