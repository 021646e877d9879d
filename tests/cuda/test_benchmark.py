"""`benchmarks.gpu` from end to end, with the simulator and PyTorch's CPU in the GPU's place."""

import importlib
import shutil
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks.shapes import Shape
from tests import optional
from tests.engine.processes import ROOT


@pytest.fixture
def benchmark(simulator, monkeypatch):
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


@pytest.mark.slow
def test_a_run_checks_against_pytorch_and_fills_the_page(benchmark, monkeypatch, tmp_path):
    small, large = Shape("gru", 2, 2, 1, 1, bidirectional=True), Shape("rnn", 2, 2, 2, 1, layers=2)
    drawn, narrow = Shape("lstm", 3, 2, 1, 2), Shape("lstm", 2, 2, 1, 1)
    stand_ins = {"SMALL": [small], "LARGE": [large], "NARROW": [narrow], "subprocess": Mock()}
    for name, value in (stand_ins | {"drawn": lambda *_: [drawn]}).items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr("benchmarks.timing.ROUNDS", 1)
    page = shutil.copy(ROOT / "docs/gpu.md", tmp_path / "gpu.md")
    monkeypatch.setattr(sys, "argv", ["gpu", "--seconds", "0.001", "--page", str(page)])
    benchmark.main()
    for text in "No GPU", small, large, drawn, narrow:
        assert str(text) in page.read_text("utf-8")
