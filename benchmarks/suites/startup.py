"""The waits before the first result: compiling, packing weights and loading a file."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import rnncell
from benchmarks import shapes
from benchmarks.contenders import ours
from benchmarks.options import Options
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.table import Row, Table
from benchmarks.timing import Contender, race

FIRST_RESULT = """
import sys, numpy, rnncell
cell = rnncell.load(sys.argv[1])
cell.forward(numpy.ones((1, 1, cell.descriptor.input_size), "float32"))
"""


def startup(options: Options) -> Iterator[Table]:
    rows = [_first_result(shape) for shape in options.select(shapes.FIRST_CELLS)]
    yield Table("From starting Python to the first result of a saved cell", rows)
    rows = [_weights(shape, options) for shape in options.select(shapes.WEIGHT_SETS)]
    yield Table("Taking weights, with the kernels loaded", rows)


def _first_result(shape: Shape) -> Row:
    row: Row = {"shape": str(shape)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cell.safetensors")
        ours.cell_for(Problem.random(shape), None).save(path)
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "cache"))}
        for cache in "cold", "warm":
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", FIRST_RESULT, path], env=environment, check=True)
            row[f"{cache} cache, s"] = time.perf_counter() - began
    return row


def _weights(shape: Shape, options: Options) -> Row:
    problem = Problem.random(shape)
    cell = ours.cell_for(problem, None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cell.safetensors")
        cell.save(path)
        contenders = [
            Contender("set_weights", partial(cell.set_weights, problem.weights)),
            Contender("load", partial(rnncell.load, path)),
        ]
        seconds = race(shape, contenders, options.seconds)
        row = {"shape": str(shape), "file MiB": path.stat().st_size / 2**20}
    return row | {f"{name} ms": value * 1e3 for name, value in seconds.items()}
