"""What `Gpu` makes of CuPy's failures, which a stand-in for CuPy raises."""

import importlib.util
import runpy
import sys
from unittest.mock import MagicMock

import pytest

from rnncell import UnsupportedError
from tests import optional

optional.module("numba_cuda")


class StatusError(RuntimeError):
    def __init__(self, status):
        self.status = status


class CUDARuntimeError(StatusError): ...


class CUDADriverError(StatusError): ...


class CUBLASError(StatusError): ...


class OutOfMemoryError(MemoryError): ...


@pytest.fixture
def cupy(monkeypatch):
    cupy = MagicMock()
    cupy.cuda.runtime.CUDARuntimeError = CUDARuntimeError
    cupy.cuda.driver.CUDADriverError = CUDADriverError
    cupy.cuda.cublas.CUBLASError = CUBLASError
    cupy.cuda.memory.OutOfMemoryError = OutOfMemoryError
    cupy.cuda.runtime.getDeviceProperties.return_value = {
        "name": b"Stand-in",
        "major": 9,
        "minor": 0,
        "multiProcessorCount": 132,
        "sharedMemPerBlockOptin": 227 << 10,
    }
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cupy.cuda)
    return cupy


def new_gpu():
    """From a copy of the module, so that no other test meets the stand-in."""
    return runpy.run_path(importlib.util.find_spec("rnncell.cuda.machines.gpu").origin)["Gpu"]()


def test_a_missing_driver_is_named(cupy):
    cupy.cuda.runtime.getDeviceProperties.side_effect = CUDARuntimeError(35)
    with pytest.raises(UnsupportedError, match="needs an NVIDIA GPU and its driver"):
        new_gpu()


def test_an_old_gpu_is_named(cupy):
    cupy.cuda.runtime.getDeviceProperties.return_value |= {"major": 7, "minor": 5}
    with pytest.raises(UnsupportedError, match="Stand-in is older"):
        new_gpu()


@pytest.mark.parametrize(
    "error", [OutOfMemoryError(), CUDARuntimeError(2), CUDADriverError(2), CUBLASError(3)], ids=repr
)
def test_a_full_gpu_is_a_refusal(cupy, error):
    cupy.asarray.side_effect, gpu = error, new_gpu()
    with pytest.raises(UnsupportedError, match="too little free memory"), gpu.current():
        gpu.keep("weights")


def test_a_full_gpu_is_a_refusal_while_an_argument_is_converted(cupy):
    cupy.asarray.side_effect = OutOfMemoryError()
    with pytest.raises(UnsupportedError, match="too little free memory"):
        new_gpu().adopt("x", "an array on the GPU")


@pytest.mark.parametrize("error", [CUDARuntimeError(700), CUBLASError(13)], ids=repr)
def test_other_failures_are_not(cupy, error):
    cupy.asarray.side_effect, gpu = error, new_gpu()
    with pytest.raises(type(error)), gpu.current():
        gpu.keep("weights")
    cupy.asarray.assert_called_once()


def test_weights_get_the_memory_that_the_pool_hoards(cupy):
    def free():
        cupy.asarray.side_effect = None

    cupy.asarray.side_effect = CUDARuntimeError(2)
    cupy.get_default_memory_pool().free_all_blocks = free
    assert new_gpu().keep("weights") is cupy.asarray.return_value
