"""What the GPU does not cover is refused by name, and nothing else depends on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest

import rnncell
from rnncell import Cell, TensorError, UnsupportedError
from tests import factories
from tests.cuda.checks import cell
from tests.engine.cases import dense

LSTM = factories.descriptor()
X = np.zeros((2, 3, 5), np.float32)


def python(code, **variables):
    code = f"import sys, rnncell; lstm = rnncell.Descriptor(**{LSTM.model_dump()}); {code}"
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"dtype": "int16"}, "int16"),
        ({"input_product_dtype": "int16"}, "int16"),
        ({"dtype": "int8"}, "int8"),
        ({"input_product_dtype": "int8"}, "int8"),
        ({"input_layers": [dense(3, 5)]}, "layers around the cell"),
        ({"output_layers": [dense(7, 2)]}, "layers around the cell"),
    ],
)
@pytest.mark.parametrize("entry", [Cell, rnncell.precompile, rnncell.is_compiled])
def test_a_descriptor_is_refused_at_once(entry, fields, name):
    with pytest.raises(UnsupportedError, match=f"'cuda' does not run {name}"):
        entry(factories.descriptor(**fields), device="cuda")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda cell: cell.forward(X, train=True), "backward"),
        (lambda cell: cell.backward(cell.forward(X[:0])), "backward"),
        (lambda cell: rnncell.precompile(LSTM, backward=True, device="cuda"), "backward"),
        (lambda cell: cell.forward_time_major(X), "streams"),
        (lambda cell: cell.require("streams"), "streams"),
        (lambda cell: cell.forward(X, gates=True), "gates"),
        (lambda cell: cell.binding(batch=3, max_steps=2), "bindings"),
        (lambda cell: cell.scratch_size("forward", 2, 3), "bindings"),
    ],
)
def test_a_call_is_refused(simulator, call, name):
    with pytest.raises(UnsupportedError, match=f"'cuda' does not run {name}"):
        call(cell(LSTM))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[..., :4]}, "x must have shape"),
        ({"x": X.astype(complex)}, "x must hold real numbers"),
        ({"h0": np.zeros((1, 2, 7))}, "h0 must have shape"),
        ({"c0": np.zeros((1, 3, 8))}, "c0 must have shape"),
        ({"lengths": [1, 1]}, "lengths must have shape"),
        ({"lengths": [1, 3, -1]}, r"from 0 to the 2 steps of x, got \[3, -1\]"),
        ({"attention": X[..., :1]}, "takes no attention"),
    ],
)
def test_nothing_unchecked_reaches_a_kernel(machine, arguments, message):
    with pytest.raises(TensorError, match=message):
        cell(LSTM).forward(**{"x": X} | arguments)


def test_attention_is_required(simulator):
    with pytest.raises(TensorError, match="needs attention"):
        cell(factories.descriptor("gru", attention=True)).forward(X)


def test_lengths_are_required_where_the_model_masks_its_padding(simulator):
    with pytest.raises(TensorError, match="masks its padding"):
        cell(LSTM.replace(needs_lengths=True)).forward(X)


@pytest.mark.slow
def test_without_a_gpu_the_error_says_so():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"}
    failure = python("rnncell.Cell(lstm, device='cuda')", **hidden).stderr.splitlines()
    assert any("UnsupportedError: device 'cuda' needs an NVIDIA GPU" in line for line in failure)


def test_the_cpu_imports_nothing_of_cuda():
    modules = python("rnncell.Cell(lstm).work(1, 1); print(*sys.modules)").stdout.split()
    assert "rnncell.cpu.passes" in modules
    assert not {"cupy", "cuda", "numba.cuda", "rnncell.cuda"} & set(modules)
