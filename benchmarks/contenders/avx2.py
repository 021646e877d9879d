"""rnncell as a CPU with only AVX2 runs it. numba settles its target at import, so in a process."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contenders import ours
from benchmarks.problem import Problem
from benchmarks.shapes import Shape
from benchmarks.timing import check_agreement, race
from rnncell.cpu.emit.host import CPU

TARGET = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


def race_types(
    shapes: Sequence[Shape], dtypes: Sequence[str], seconds: float
) -> list[dict[str, float]]:
    """For each shape, a call's seconds on one thread, by the contenders' names."""
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((shapes, dtypes, seconds)),
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | TARGET,
        check=True,
    )
    return list(map(json.loads, done.stdout.splitlines()))


def _main() -> None:
    assert CPU.name == "avx2"
    shapes, dtypes, seconds = pickle.load(sys.stdin.buffer)
    for shape in shapes:
        problem = Problem.random(shape)
        contenders = [ours.forward(problem, 1, dtype) for dtype in dtypes]
        check_agreement(contenders)
        print(json.dumps(race(shape, contenders, seconds)))


if __name__ == "__main__":
    _main()
