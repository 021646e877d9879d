"""Time cells and inputs drawn at random through each interface, beside the hand-made server.

One caller waits for each reply, on another core than the server's. Its own work counts.
"""

import argparse
import tempfile
from contextlib import ExitStack

import onnx

import rnncell
from benchmarks import shapes
from benchmarks.contenders import onnx_graph, ours
from benchmarks.load import servers
from benchmarks.load.callers import Callers, timed
from benchmarks.problem import Problem
from benchmarks.table import Row, Table, microseconds
from rnnserve.wire.encodings import JSON, MSGPACK


def _rows(core: int, shape: shapes.Shape, seconds: float) -> tuple[Row, Row]:
    problem = Problem.random(shape)
    with ExitStack() as stack:
        graph = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".onnx")).name
        onnx.save(onnx_graph.model(problem), graph)
        running = stack.enter_context(servers.both(core, ours.cell_for(problem, 1), graph))
        callers, dy = Callers(running, problem.x, stack), problem.output_gradient()
        forwards = {
            "engine": callers.engine(),
            "binding": callers.binding(),
            "MessagePack": callers.http_forward(MSGPACK),
            "WebSocket": None if shape.bidirectional else callers.websocket_step(),
            "/v2": callers.triton(is_step=False),
            "Client": callers.client_forward(),
            "JSON": callers.http_forward(JSON),
            "baseline bytes": callers.baseline_forward(as_json=False),
            "baseline JSON": callers.baseline_forward(as_json=True),
        }
        backwards = {
            "backward, engine": callers.engine_backward(dy),
            "backward, Client": callers.client_backward(dy),
        }
        uploads = {
            "set_weights, engine": callers.engine_upload(problem.weights),
            "set_weights, Client": callers.client_upload(problem.weights),
        }
        times = timed(shape, forwards, seconds)
        others = timed(shape, backwards, seconds) | timed(shape, uploads, seconds)
    leads = {
        "lead, bytes": times["baseline bytes"] / times["MessagePack"],
        "lead, JSON": times["baseline JSON"] / times["JSON"],
    }
    name = {"shape": str(shape)}
    return name | microseconds(times) | leads, name | microseconds(others)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.drawn", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each interface and shape")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=12, help="of shapes")
    options = parser.parse_args()
    core = servers.core_for_servers()
    rnncell.set_num_threads(1)
    drawn = shapes.drawn(options.seed, options.count)
    forward, other = zip(*(_rows(core, shape, options.seconds) for shape in drawn), strict=True)
    table = Table(f"Forward on shapes drawn from seed {options.seed}", list(forward))
    table.summarize("lead, bytes")
    table.summarize("lead, JSON")
    print(table.markdown(), end="\n\n")
    print(Table("Backward with its forward, and new weights", list(other)).markdown())


if __name__ == "__main__":
    main()
