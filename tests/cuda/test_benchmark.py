"""`benchmarks.gpu` from end to end, with the simulator and PyTorch's CPU in the GPU's place."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.shapes import Shape
from tests import optional

pytestmark = pytest.mark.slow

EMPTY_PAGE = "<!-- begin gpu -->\n<!-- end gpu -->\n"
SMALL = Shape("gru", 2, 2, 1, 1, bidirectional=True)
LARGE = Shape("rnn", 2, 2, 2, 1, layers=2)
DRAWN = Shape("lstm", 3, 2, 1, 2)
NARROW = Shape("lstm", 2, 2, 1, 1)


@pytest.fixture
def gpu_benchmark(simulator, monkeypatch):
    torch = optional.module("torch")

    class OnTheCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            moved = {"device": "cpu"} if (kwargs or {}).get("device") == "cuda" else {}
            return function(*args, **(kwargs or {}) | moved)

    cuda = SimpleNamespace(runtime=SimpleNamespace(deviceSynchronize=lambda: None))
    cupy = SimpleNamespace(asarray=np.asarray, asnumpy=np.asarray, cuda=cuda, __version__="none")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    with OnTheCpu(), torch.enable_grad():  # the latter puts back what the benchmark turns off
        yield importlib.import_module("benchmarks.gpu")
    del sys.modules["benchmarks.gpu"]


@pytest.fixture
def benchmark(gpu_benchmark, monkeypatch):
    """With tiny shapes. It runs `true` in place of tests/cuda, which would never end."""
    monkeypatch.setattr(gpu_benchmark, "SMALL", [SMALL])
    monkeypatch.setattr(gpu_benchmark, "LARGE", [LARGE])
    monkeypatch.setattr(gpu_benchmark, "NARROW", [NARROW])
    monkeypatch.setattr(gpu_benchmark, "drawn", lambda *_: [DRAWN])
    monkeypatch.setattr(gpu_benchmark, "TESTS", ["true"])
    monkeypatch.setattr("benchmarks.timing.ROUNDS", 1)
    return gpu_benchmark


@pytest.fixture
def page(monkeypatch, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(EMPTY_PAGE)
    monkeypatch.setattr(sys, "argv", ["gpu", "--seconds", "0.001", "--page", str(page)])
    return page


def test_each_shape_gets_its_times_and_the_lead(benchmark, page):
    benchmark.main()
    lines = page.read_text("utf-8").splitlines()
    assert any(line.startswith("No GPU") for line in lines)
    for shape in SMALL, LARGE, DRAWN, NARROW:
        (row,) = [line for line in lines if line.startswith(f"| {shape} ")]
        cudnn, ours, _, lead = (float(cell.replace(",", "")) for cell in row.split("|")[2:-1])
        assert lead == pytest.approx(cudnn / ours, rel=0.02)


def test_a_result_that_differs_from_pytorchs_stops_the_run(benchmark, page, simulator, monkeypatch):
    multiply = simulator.multiply

    def slightly_wrong(a, b, out, depth, exact):
        multiply(a, b, out, depth, exact)
        out += 0.01

    monkeypatch.setattr(simulator, "multiply", slightly_wrong)
    with pytest.raises(AssertionError, match="ours and cuDNN differ"):
        benchmark.main()
    assert page.read_text() == EMPTY_PAGE


def test_failing_tests_stop_the_run(benchmark, page, monkeypatch):
    monkeypatch.setattr(benchmark, "TESTS", ["false"])
    with pytest.raises(subprocess.CalledProcessError):
        benchmark.main()
    assert page.read_text() == EMPTY_PAGE
