"""The waits before the first result: compiling, packing weights and loading a file."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np

import rnncell
from benchmarks import real_models, shapes
from benchmarks.contenders import ours
from benchmarks.load.servers import free_port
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


class ServedGraph(NamedTuple):
    name: str
    path: str  # under models/
    x_shape: tuple[int, ...]
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name


SERVED_GRAPHS = [
    ServedGraph("GTCRN", "gtcrn/gtcrn.onnx", (1, 257, 1, 2)),
    ServedGraph("GTCRN on audio", "gtcrn/gtcrn.onnx", (4096,), ("--descriptor", "gtcrn")),
    ServedGraph(
        "Silero on audio", "silero_vad/silero_vad.onnx", (4096,), ("--descriptor", "silero")
    ),
    ServedGraph(
        "Silero on whole sequences",
        "silero_vad/silero_vad_16k_sequence.onnx",
        (100, 576),
        ("--graph",),
    ),
]


def startup(options: Options) -> Iterator[Table]:
    rows = [_first_result(shape) for shape in options.select(shapes.FIRST_CELLS)]
    yield Table("From starting Python to the first result of a saved cell", rows)
    if real_models.VARIABLE in os.environ:
        rows = [_first_answer(graph) for graph in options.select(SERVED_GRAPHS)]
        yield Table("From `rnnserve serve` to the first answer of a graph", rows)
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


def _first_answer(graph: ServedGraph) -> Row:
    row: Row = {"model": str(graph)}
    file = Path(os.environ[real_models.VARIABLE], "models", graph.path)
    body = {"x": np.zeros(graph.x_shape).tolist()}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        for cache in "cold", "warm":
            port = free_port()
            command = [sys.executable, "-m", "rnnserve", "serve", str(file), *graph.options]
            command += ["--name=m", f"--port={port}", f"--data-dir={folder}/{cache}"]
            began = time.perf_counter()
            with subprocess.Popen([*command, "--log-level=error"], env=environment) as server:
                try:
                    _post_once_listening(server, f"http://127.0.0.1:{port}", body)
                    row[f"{cache} cache, s"] = time.perf_counter() - began
                finally:
                    server.terminate()
    return row


def _post_once_listening(server: subprocess.Popen[bytes], url: str, body: object) -> None:
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        while server.poll() is None:
            with suppress(httpx.ConnectError):
                client.post("/v1/cells/m/forward", json=body).raise_for_status()
                return
            time.sleep(0.05)
    raise RuntimeError(f"{server.args!r} did not start")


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
