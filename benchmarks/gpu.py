"""Checks the CUDA kernels on this machine's GPU, then times them beside cuDNN through PyTorch."""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cupy
import torch

import rnncell
from benchmarks import page
from benchmarks.problem import Problem
from benchmarks.shapes import Shape, drawn
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import Contender, check_agreement, race

SMALL = (
    *(
        Shape(kind, size, size, 100, batch)
        for kind in ("lstm", "gru", "rnn")
        for size in (32, 64, 128, 256)
        for batch in (1, 16, 64)
    ),
    Shape("lstm", 128, 128, 1, 1, origin="Silero"),
    Shape("lstm", 257, 128, 200, 1, layers=2, origin="DTLN"),
    Shape("lstm", 4, 126, 720, 1, origin="NOAA"),
    Shape("lstm", 1, 32, 2048, 1),
    Shape("lstm", 256, 256, 50, 64, bidirectional=True, origin="GNMT"),
    Shape("lstm", 40, 256, 40, 16, layers=3),
    Shape("gru", 256, 256, 14, 8, origin="g2p_en"),
    Shape("gru", 64, 128, 100, 4, layers=2, bidirectional=True),
)

LARGE = (
    Shape("lstm", 512, 512, 25, 1, origin="DeepBench"),
    Shape("lstm", 512, 512, 25, 64, origin="DeepBench"),
    Shape("lstm", 1024, 1024, 25, 4, origin="DeepBench"),
    Shape("lstm", 1024, 1024, 25, 128, origin="DeepBench"),
    Shape("lstm", 1536, 1536, 50, 4, origin="DeepBench"),
    Shape("lstm", 2048, 2048, 25, 64, origin="DeepBench"),
    Shape("lstm", 4096, 4096, 25, 32, origin="DeepBench"),
    Shape("lstm", 240, 1024, 64, 896, origin="RNN-T"),
    Shape("lstm", 1024, 512, 1, 640, origin="GNMT"),
    Shape("lstm", 512, 512, 50, 128, layers=4),
    Shape("lstm", 512, 512, 50, 128, bidirectional=True),
    Shape("lstm", 128, 128, 50, 1024),
    Shape("gru", 512, 256, 50, 168, origin="LIBXSMM"),
    Shape("gru", 1024, 1024, 200, 32),
    Shape("gru", 2048, 2048, 187, 4, origin="DeepBench"),
    Shape("rnn", 1760, 1760, 50, 16, origin="DeepBench"),
    Shape("rnn", 2560, 2560, 50, 64, origin="DeepBench"),
)

NARROW = (Shape("lstm", 128, 128, 100, 16), LARGE[1], LARGE[3], LARGE[5])

TESTS = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "12", "tests/cuda"]
MODULES = {"rnn": torch.nn.RNN, "lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
OURS, CUDNN, FROM_HOST, LEAD = "ours", "cuDNN", "ours from numpy", "lead"


def _finished(result: Any) -> Any:
    cupy.cuda.runtime.deviceSynchronize()
    return result


def cudnn(problem: Problem, dtype: str) -> Contender:
    shape = problem.shape
    module = MODULES[shape.kind](
        shape.input_size, shape.hidden_size, shape.layers, bidirectional=shape.bidirectional
    )
    module.load_state_dict({name: torch.tensor(array) for name, array in problem.weights.items()})
    where = {"device": "cuda", "dtype": getattr(torch, dtype)}
    module.to(**where).eval()
    x, *states = (torch.tensor(array, **where) for array in (problem.x, *problem.states))
    initial = tuple(states) if shape.kind == "lstm" else states[0]

    def read(result: Any) -> list[Any]:
        y, final = result
        return [t.float().cpu().numpy() for t in (y, *(final if shape.kind == "lstm" else [final]))]

    return Contender(CUDNN, lambda: _finished(module.forward(x, initial)), read, dtype)


def ours(problem: Problem, dtype: str) -> list[Contender]:
    cell = rnncell.Cell(problem.shape.descriptor.replace(dtype=dtype), device="cuda")
    cell.set_weights(problem.weights)
    on_host = problem.x, *problem.states
    on_device = [cupy.asarray(array) for array in on_host]

    def read(result: rnncell.Result) -> list[Any]:
        return [cupy.asnumpy(a) for a in (result.y, result.h_n, result.c_n) if a is not None]

    return [
        Contender(OURS, lambda: _finished(cell.forward(*on_device)), read, dtype),
        Contender(FROM_HOST, lambda: cell.forward(*on_host), read, dtype),
    ]


def measure(shape: Shape, dtype: str, seconds: float) -> Row:
    problem = Problem.random(shape)
    contenders = [cudnn(problem, dtype), *ours(problem, dtype)]
    check_agreement(contenders)
    times = race(shape, contenders, seconds)
    return {"shape": str(shape), **microseconds(times), LEAD: times[CUDNN] / times[OURS]}


def table(title: str, shapes: Iterable[Shape], seconds: float, dtype: str = "float32") -> str:
    made = Table(title, [measure(shape, dtype, seconds) for shape in shapes])
    made.summarize(LEAD)
    print(text := made.markdown(), end="\n\n", flush=True)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, help="rewrite the figures in this page")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each shape and contender")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    options = parser.parse_args()

    rnncell.Cell(SMALL[0].descriptor, device="cuda")  # without a GPU, the tests would only skip
    subprocess.run(TESTS, cwd=Path(__file__).parents[1], check=True)

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_grad_enabled(False)
    sections = [
        f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}, "
        f"numba-cuda {version('numba-cuda')}.",
        table("K ≤ 256 and N ≤ 64, float32", SMALL, options.seconds),
        table("Large shapes, float32", LARGE, options.seconds),
        table(
            f"Random shapes (seed {options.seed}), float32",
            drawn(options.seed, 10),
            options.seconds,
        ),
        table("float16", NARROW, options.seconds, "float16"),
    ]
    if options.page:
        page.rewrite(options.page, "gpu", "\n\n".join(sections))


if __name__ == "__main__":
    main()
