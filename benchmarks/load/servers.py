"""Both servers on one core, with the same model."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import onnx
from onnx import helper, numpy_helper

import rnncell

SIZE = 128  # of the input and of the state


class Servers(NamedTuple):
    ours: int  # ports
    baseline: int
    cell: rnncell.Cell | rnncell.Graph


def lstm() -> rnncell.Cell:
    rng = np.random.default_rng(0)
    cell = rnncell.Cell(rnncell.Descriptor(kind="lstm", input_size=SIZE, hidden_size=SIZE))
    cell.set_weights({n: rng.uniform(-0.09, 0.09, cell.layout(n).shape) for n in ("w", "r", "b")})
    return cell


def _graph(cell: rnncell.Cell) -> onnx.ModelProto:
    order = np.arange(4 * SIZE).reshape(4, SIZE)[[0, 3, 2, 1]].ravel()  # i, g, f, o to i, o, f, g
    w, r, b = (cell.weights()[name].T[order][None] for name in ("w", "r", "b"))
    weights = {"w": w, "r": r, "b": np.concatenate([b, np.zeros_like(b)], axis=1)}
    inputs, outputs = ["x", "w", "r", "b", "", "h0", "c0"], ["y", "h_n", "c_n"]
    graph = helper.make_graph(
        [helper.make_node("LSTM", inputs, outputs, hidden_size=SIZE)],
        "step",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [first, "N", SIZE])
            for name, first in (("x", "T"), ("h0", 1), ("c0", 1))
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def core_for_servers() -> int:
    """Moves this process to another."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        sys.exit("this benchmark needs two cores")
    os.sched_setaffinity(0, {cores[-1]})
    return cores[0]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def program(
    core: int, command: list[object], is_ready: Callable[[], bool], **variables: str
) -> Iterator[int]:
    """Its process id, until the block ends."""
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | variables,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
        try:
            while not is_ready():
                if child.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{child.args} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield child.pid
        finally:
            child.terminate()
            child.wait()


@contextmanager
def module(core: int, *arguments: object) -> Iterator[tuple[int, int]]:
    """The port and the process id of `python -m ARGUMENTS PORT`, until the block ends."""
    port = free_port()
    with program(core, [sys.executable, "-m", *arguments, port], lambda: is_ready(port)) as pid:
        yield port, pid


def is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
    return False


def upload(port: int, model: rnncell.Model) -> None:
    url = f"http://127.0.0.1:{port}/v1/cells/lstm"
    httpx.put(url, content=model.to_bytes(), timeout=120, trust_env=False).raise_for_status()


@contextmanager
def process(core: int, *options: str, main: str = "rnnserve") -> Iterator[tuple[int, int, Path]]:
    """Our server without cells: its port, its process id and its data directory."""
    with (
        tempfile.TemporaryDirectory() as folder,
        module(core, main, "serve", *options, "--data-dir", folder, "--port") as (port, pid),
    ):
        yield port, pid, Path(folder)


@contextmanager
def ours(core: int, model: rnncell.Model, *options: str) -> Iterator[int]:
    with process(core, *options) as (port, _, _):
        upload(port, model)
        yield port


@contextmanager
def baseline(core: int, model: object) -> Iterator[int]:
    with module(core, "benchmarks.load.baseline", model) as (port, _):
        yield port


@contextmanager
def both(core: int, cell: rnncell.Cell, baselines_model: object) -> Iterator[Servers]:
    with ours(core, cell) as port, baseline(core, baselines_model) as baselines_port:
        yield Servers(port, baselines_port, cell)


@contextmanager
def running(core: int) -> Iterator[Servers]:
    cell = lstm()
    with tempfile.NamedTemporaryFile(suffix=".onnx") as model:
        onnx.save(_graph(cell), model.name)
        with both(core, cell, model.name) as servers:
            yield servers
