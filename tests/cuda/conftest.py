"""Most tests here run in numba's simulator, and again on the GPU where there is one."""

import importlib.util
import sys

import pytest

import rnncell
from rnncell import cuda
from tests import optional


def has_gpu():
    if importlib.util.find_spec("cupy") is None:
        return False
    try:
        return cuda.find_machine().arrays.__name__ == "cupy"
    except rnncell.UnsupportedError:
        return False


def pytest_generate_tests(metafunc):
    if "machine" in metafunc.fixturenames:
        metafunc.parametrize("machine", ["simulator", *["gpu"] * has_gpu()], indirect=True)


@pytest.fixture
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def simulator(monkeypatch):
    optional.module("numba_cuda")
    from rnncell.cuda.machines.simulator import Simulator

    simulator = Simulator()
    monkeypatch.setattr(cuda, "find_machine", lambda: simulator)
    # The simulator's own thread spins, and would keep the GIL for 5 ms at every barrier.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield simulator
    sys.setswitchinterval(interval)


@pytest.fixture
def gpu():
    """CI has none, so this skips even where all tests must run."""
    if not has_gpu():
        pytest.skip("there is no NVIDIA GPU with CuPy")
    return cuda.find_machine()
