"""Time one run of small and large graphs through each interface, beside the hand-made server.

One caller waits for each reply, on another core than the server's. Its own work counts. The
published files are in RNNSERVE_SHARED/models, and PyTorch exports the others.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

import rnncell
from benchmarks.load import servers
from benchmarks.load.callers import Callers, timed
from benchmarks.suites import graphs, sequences
from benchmarks.table import Row, Table, microseconds
from rnnserve.wire.encodings import JSON, MSGPACK

PUBLISHED = "GTCRN", "DTLN stage 1"
EXPORTED = "forecaster, 2 LSTMs of 32", "denoiser, 2 GRUs", "tagger, BiLSTM"


def _cases(folder: Path) -> Iterator[tuple[str, Path, tuple[int, ...]]]:
    for file in graphs.FILES:
        if file.name in PUBLISHED:
            first, *_ = file.load(threads=1).inputs.values()
            yield file.name, file.location, tuple(map(int, first.shape))
    torch.manual_seed(0)
    for index, case in enumerate(sequences.CASES):
        if case.name in EXPORTED:
            yield case.name, sequences.export(case, folder / f"{index}.onnx"), case.shape


def _row(core: int, port: int, file: Path, shape: tuple[int, ...], seconds: float) -> Row:
    graph = rnncell.Graph(file, threads=1)
    servers.upload(port, graph)
    x = np.random.default_rng(0).random(shape, np.float32)
    sizes = "x".join(map(str, shape))
    with ExitStack() as stack:
        module = "benchmarks.load.graph_baseline"
        baseline, _ = stack.enter_context(servers.module(core, module, file, sizes))
        callers = Callers(servers.Servers(port, baseline, graph), x, stack)
        calls = {
            "engine": lambda: graph.forward(x).out,
            "MessagePack": callers.http_forward(MSGPACK),
            "/v2": callers.triton(is_step=False),
            "Client": callers.client_forward(),
            "JSON": callers.http_forward(JSON),
            "baseline bytes": callers.baseline_forward(as_json=False),
            "baseline JSON": callers.baseline_forward(as_json=True),
        }
        times = timed(file.name, calls, seconds)
    leads = {
        "lead, bytes": times["baseline bytes"] / times["MessagePack"],
        "lead, JSON": times["baseline JSON"] / times["JSON"],
    }
    return {"input": " x ".join(map(str, shape))} | microseconds(times) | leads


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.graph_forward", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each interface and graph")
    options = parser.parse_args()
    core = servers.core_for_servers()
    rnncell.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, servers.process(core) as (port, _, _):
        rows = [
            {"graph": name} | _row(core, port, file, shape, options.seconds)
            for name, file, shape in _cases(Path(folder))
        ]
    table = Table("Forward of graphs", rows)
    table.summarize("lead, bytes")
    table.summarize("lead, JSON")
    print(table.markdown())


if __name__ == "__main__":
    main()
