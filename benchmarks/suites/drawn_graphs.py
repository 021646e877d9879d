"""Streaming graphs that nothing was tuned to: `--seed` draws their sizes and weights."""

import math
import random
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import rnncell
from benchmarks.contenders import onnx_runtime, ours
from benchmarks.drawn_networks import KINDS, Streaming
from benchmarks.options import Options
from benchmarks.problem import Array
from benchmarks.table import Row, Table
from benchmarks.timing import Contender, check_agreement, race

MANY = 64
DRAWS = 2  # of each kind


def drawn_graphs(options: Options) -> Iterator[Table]:
    table = Table("Drawn graphs on one thread, in µs for a frame of one stream")
    with tempfile.TemporaryDirectory() as folder:
        for name, network in _drawn(options.seed):
            if options.select([name]):
                table.rows.append(_row(name, network, Path(folder, "drawn.onnx"), options))
    table.summarize("lead, alone", "all graphs")
    table.summarize(f"lead, of {MANY}", "all graphs")
    yield table


def _drawn(seed: int) -> Iterator[tuple[str, Streaming]]:
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    for kind in KINDS:
        for number in range(1, DRAWS + 1):
            yield f"{kind.__name__} {number}", kind(size).eval()


def _export(network: Streaming, path: Path) -> dict[str, tuple[int, ...]]:
    """With an open batch, so that ONNX Runtime may take all streams at once. Gives the inputs."""
    shapes = {"x": network.frame} | {f"state{n}": shape for n, shape in enumerate(network.states)}
    with warnings.catch_warnings(action="ignore"):  # that this exporter is the older one
        torch.onnx.export(
            network,
            tuple(torch.zeros(1, *shape) for shape in shapes.values()),
            path,
            input_names=list(shapes),
            output_names=[f"next_{name}" for name in shapes],
            dynamic_axes={name: {0: "batch"} for name in shapes},
            dynamo=False,
        )
    return shapes


def _flattened(outputs: Iterable[Array]) -> list[Array]:
    return [output.ravel() for output in outputs]


def _row(name: str, network: Streaming, path: Path, options: Options) -> Row:
    shapes = _export(network, path)
    graph = rnncell.Graph(path, threads=1)
    session = onnx_runtime.session(path, 1)
    rng = np.random.default_rng(options.seed)
    row: Row = {"graph": name, "parameters": f"{graph.description.parameters:,}"}

    for streams, label in (1, "alone"), (MANY, f"of {MANY}"):
        batch = {n: rng.random((streams, *shape), np.float32) - 0.5 for n, shape in shapes.items()}
        runs = {n: array[:, None] for n, array in batch.items()}
        call = partial(graph.run, batch) if streams == 1 else partial(graph.run_many, runs)
        contenders = [
            Contender(ours.NAME, call, lambda outputs: _flattened(outputs.values())),
            Contender(onnx_runtime.NAME, partial(session.run, None, batch), _flattened),
        ]
        check_agreement(contenders)
        seconds = race(f"{name}, {label}", contenders, options.seconds)
        row |= {f"{who}, {label}": each * 1e6 / streams for who, each in seconds.items()}
        row[f"lead, {label}"] = seconds[onnx_runtime.NAME] / seconds[ours.NAME]
    return row
