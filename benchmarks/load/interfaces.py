"""Time the same calls of an LSTM 128 through every interface, beside the hand-made server.

One caller waits for each reply, on another core than the server's. Its own work counts.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import rnncell
from benchmarks.load import servers
from benchmarks.load.callers import Call, Callers, timed
from benchmarks.table import Row, Table
from rnnserve.wire.encodings import JSON, MSGPACK

SHAPES = (1, 1), (100, 1), (100, 32)  # steps and batch


def _interfaces(callers: Callers) -> dict[str, Call | None]:
    return {
        "engine": callers.engine(),
        "binding": callers.binding(),
        "forward, MessagePack": callers.http_forward(MSGPACK),
        "forward, JSON": callers.http_forward(JSON),
        "step, MessagePack": callers.http_step(MSGPACK),
        "step, JSON": callers.http_step(JSON),
        "step, WebSocket": callers.websocket_step(),
        "forward, tritonclient": callers.triton(is_step=False),
        "step, tritonclient": callers.triton(is_step=True),
        "forward, Client": callers.client_forward(),
        "forward, AsyncClient": callers.async_client_forward(),
        "step, Client": callers.client_step(),
        "baseline, bytes": callers.baseline_binary(on_httpx=False),
        "baseline, JSON": callers.baseline_json(),
        "baseline, bytes by httpx": callers.baseline_binary(on_httpx=True),
    }


def calls(running: servers.Servers, seconds: float) -> Table:
    rows: dict[str, Row] = {}
    for steps, batch in SHAPES:
        x = np.random.default_rng(steps).standard_normal((steps, batch, servers.SIZE), np.float32)
        with ExitStack() as stack:
            each = _interfaces(Callers(running, x, stack))
            for name, taken in timed(x.shape, each, seconds).items():
                rows.setdefault(name, {"": name})[f"T={steps}, N={batch} µs"] = taken * 1e6
    return Table("One call of an LSTM 128, by interface", list(rows.values()))


def commands(running: servers.Servers) -> Table:
    url = ["--url", f"http://127.0.0.1:{running.ours}"]
    with tempfile.TemporaryDirectory() as folder:
        running.cell.save(model := Path(folder, "model.safetensors"))
        arguments = {
            "--help": [],
            "list": url,
            "inspect": [model],
            "convert": [model, Path(folder, "int8.safetensors"), "--dtype", "int8"],
            "push": [model, *url],
            "bench": [model, "--steps", "1", "--batch", "1", "--seconds", "0"],
        }
        rows = [
            {"command": name, "seconds": median(_seconds(name, *rest) for _ in range(3))}
            for name, rest in arguments.items()
        ]
    return Table("The command line, from start to exit", rows)


def _seconds(*arguments: object) -> float:
    began, command = time.perf_counter(), [sys.executable, "-m", "rnnserve", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.interfaces", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each interface and shape")
    options = parser.parse_args()
    core = servers.core_for_servers()
    rnncell.set_num_threads(1)
    with servers.running(core) as running:
        print(calls(running, options.seconds).markdown(), end="\n\n")
        print(commands(running).markdown())


if __name__ == "__main__":
    main()
