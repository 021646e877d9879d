"""What could spoil the speed: busy neighbours, threads that spin while idle, and denormals."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import fmean

import numpy as np

from benchmarks import shapes
from benchmarks.contenders import ours
from benchmarks.options import Options
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import check_agreement, race, times_of

NEIGHBOURS = 2
# A neighbour also ends by itself, should this process be killed.
NEIGHBOUR = "import os\nparent = os.getppid()\nprint(flush=True)\nwhile os.getppid() == parent: ..."
TURNS = 150  # of each setting. The scheduler keeps a way of sharing the cores for seconds.
IDLE_SECONDS = 0.25


def contention(options: Options) -> Iterator[Table]:
    cases = options.select(shapes.CONTENTION)
    with _busy_neighbours():
        rows = [_beside_neighbours(shape, options) for shape in cases]
    for table in (
        Table(f"Beside {NEIGHBOURS} busy processes (mean times)", rows),
        Table("Denormal inputs, states and results", [_denormals(s, options) for s in cases]),
    ):
        table.summarize("slow-down")
        yield table
    yield Table("Processor time while idle, default threads", [_idle(shape) for shape in cases])


@contextmanager
def _busy_neighbours() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(NEIGHBOURS):
            neighbour = subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE)
            stack.enter_context(neighbour)
            stack.callback(neighbour.kill)
            assert neighbour.stdout
            neighbour.stdout.readline()
        yield


def _beside_neighbours(shape: Shape, options: Options) -> Row:
    """All the time over all the calls. A median would show only whether a core was shared."""
    problem = Problem.random(shape)
    one = replace(ours.forward(problem, 1), name="1 thread")
    default = replace(ours.forward(problem, None), name="default threads")
    check_agreement([one, default])
    calls: dict[str, list[float]] = {one.name: [], default.name: []}
    for contender in [one, default] * TURNS:
        calls[contender.name] += times_of(contender.call, options.seconds)
    seconds = {name: fmean(times) for name, times in calls.items()}
    return {
        "shape": str(shape),
        **microseconds(seconds),
        "slow-down": seconds[default.name] / seconds[one.name],
    }


def _denormals(shape: Shape, options: Options) -> Row:
    """Without biases, every value of the recurrence stays as small as the inputs."""
    normal, factor = Problem.random(shape), np.float32(1e-39)
    denormal = Problem(
        shape,
        {name: array * (not name.startswith("bias")) for name, array in normal.weights.items()},
        normal.x * factor,
        tuple(state * factor for state in normal.states),
    )
    contenders = [
        replace(ours.forward(problem, None), name=name)
        for name, problem in {"normal": normal, "denormal": denormal}.items()
    ]
    seconds = race(shape, contenders, options.seconds)
    slow_down = seconds["denormal"] / seconds["normal"]
    return {"shape": str(shape), **microseconds(seconds), "slow-down": slow_down}


def _idle(shape: Shape) -> Row:
    contender = ours.forward(Problem.random(shape), None)
    contender.call()
    row: Row = {"shape": str(shape)}
    for period in "first", "next":
        began = time.process_time()
        time.sleep(IDLE_SECONDS)
        row[f"ms in the {period} {IDLE_SECONDS} s"] = (time.process_time() - began) * 1e3
    return row
