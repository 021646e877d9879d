"""Single steps on the caller's memory, beside ONNX Runtime's `run` and its I/O binding."""

from collections.abc import Iterator

from benchmarks import shapes
from benchmarks.contenders import onnx_runtime, ours
from benchmarks.options import Options, on_threads
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race


def binding(options: Options) -> Iterator[Table]:
    for threads in options.threads:
        rows = [_row(shape, threads, options) for shape in options.select(shapes.SINGLE_STEPS)]
        yield Table(on_threads("One step through a binding", threads), rows)


def _row(shape: Shape, threads: int, options: Options) -> Row:
    problem = Problem.random(shape)
    bound, peers_bound = ours.bound(problem, threads), onnx_runtime.bound(problem, threads)
    peers = onnx_runtime.forward(problem, threads)
    contenders = [bound, ours.forward(problem, threads), *peers_bound, *peers]
    check_agreement(contenders)
    seconds = race(shape, contenders, options.seconds)
    return {
        "shape": str(shape),
        **microseconds(seconds),
        "lead over run": seconds[peers[0].name] / seconds[bound.name],
        "lead over bound": seconds[peers_bound[0].name] / seconds[bound.name],
    }
