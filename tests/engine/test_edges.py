"""Corners where padding, reused memory or a missing resource could show."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rnncell
from tests import factories, reference
from tests.engine.cases import VARIANTS


@pytest.mark.parametrize("pooling", ["last_step", "mean"])
def test_a_frame_keeps_its_channels_through_pooling(pooling):
    conv = {"type": "conv1d", "in_channels": 1, "out_channels": 3, "kernel_size": 2, "weight": "k"}
    layers = [conv, {"type": pooling}, {"type": "reflect_pad", "left": 2, "right": 1}]
    descriptor = factories.descriptor(output_layers=layers)
    weights, inputs = factories.weights(descriptor), factories.inputs(descriptor, ragged=True)
    out = factories.cell(descriptor, weights).forward(**inputs).out
    assert out.shape == (3, 3 * 9)
    assert_allclose(out, reference.forward(descriptor, weights, **inputs).out, atol=1e-5)


@pytest.mark.parametrize("variant", ["rnn", "lstm", "gru"])
def test_an_infinite_input_does_not_spread_through_the_padding_lanes(variant):
    cell = factories.cell(factories.descriptor(**VARIANTS[variant], hidden_size=17))
    x = factories.inputs(cell.descriptor)["x"]
    x[2, 1, 0] = np.inf
    result = cell.forward(x, train=True)
    gradients = cell.backward(result, np.ones_like(result.y))
    for array in gradients.dx, gradients.dh0, gradients.weights()["r"], gradients.weights()["b"]:
        assert np.isfinite(array).all()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_batch_that_is_taken_in_turns_gives_each_row_its_own_bits(threads, ragged):
    descriptor = factories.descriptor(num_layers=2, direction="bidirectional")
    cell = factories.cell(descriptor, threads=threads)
    inputs = factories.inputs(descriptor, steps=4, batch=1301, ragged=ragged)
    whole = cell.forward(**inputs)
    for rows in np.array_split(np.arange(1301), 13):
        part = cell.forward(
            **{n: a[rows] if a.ndim == 1 else a[:, rows] for n, a in inputs.items()}
        )
        assert_array_equal(part.y, whole.y[:, rows])
        assert_array_equal(part.c_n, whole.c_n[:, rows])


def test_an_empty_batch_needs_no_memory_however_long_it_is():
    cell = factories.cell(factories.descriptor(num_layers=2, direction="bidirectional"))
    result = cell.forward(np.empty((2_000_000_000, 0, 5), np.float32), train=True)
    assert not cell.backward(result).weights()["w"].any()


def test_a_descriptor_takes_numpy_values_and_checks_its_copies():
    dense = {"type": "dense", "input_size": np.int32(3), "output_size": 8, "weight": "d"}
    descriptor = rnncell.Descriptor(
        kind="gru", input_size=np.int64(8), hidden_size=4, dtype=np.float16, input_layers=[dense]
    )
    assert (descriptor.input_size, descriptor.x_size, descriptor.dtype) == (8, 3, "float16")
    with pytest.raises(rnncell.DescriptorError, match="input_layers give 8"):
        descriptor.model_copy(update={"input_size": 80})


@pytest.mark.parametrize(
    "change", [{"dtype": "bfloat16"}, {"descriptor": {"weight_format": "ck", "dtype": "bfloat16"}}]
)
def test_a_packed_cell_loads_in_another_layout(tmp_path, change):
    blocks = {"weight_format": "packed", "block_c": 4, "block_k": 8}
    descriptor = factories.descriptor(input_size=8, hidden_size=16, **blocks)
    factories.cell(descriptor).save(tmp_path / "cell.safetensors")
    cell = rnncell.load(tmp_path / "cell.safetensors", **change)
    assert cell.descriptor.dtype == "bfloat16"
    plain = cell.layout("w").unpack(cell.weights()["w"])
    assert_array_equal(plain, factories.weights(descriptor)["w"])


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(rnncell.ModelFileError, match=r"absent/cell: No such file"):
        factories.cell(factories.descriptor()).save(tmp_path / "absent" / "cell")


def test_backward_refuses_another_x_than_its_forward_had():
    binding = factories.cell(factories.descriptor()).binding(batch=3, max_steps=6)
    for name in "x", "y", "dy", "dw":
        binding.bind(name, np.ones(binding.layout(name).shape, np.float32))
    binding.execute("forward")
    binding.bind("x", binding.get("x") * 2)
    with pytest.raises(rnncell.StateError, match="the x of its forward"):
        binding.execute("backward_weights")


LARGE_CALL = """
import threading, numpy as np
from tests import factories
descriptor = factories.descriptor(input_size=256, hidden_size=256)
cell, x = factories.cell(descriptor, threads=3), np.ones((50, 1, 256), np.float32)
expected = factories.cell(descriptor, threads=1).forward(x).y
"""
NO_THREADS = """
def refuse(thread):
    raise RuntimeError("can't start new thread")
threading.Thread.start = refuse
assert np.array_equal(cell.forward(x).y, expected)
"""
EXIT_DURING_A_CALL = """
started = threading.Event()
def call_for_ever():
    while True:
        cell.forward(x)
        started.set()
threading.Thread(target=call_for_ever, daemon=True).start()
started.wait()
"""


@pytest.mark.parametrize("script", [NO_THREADS, EXIT_DURING_A_CALL], ids=["no threads", "exit"])
def test_the_team_keeps_no_process_from_working_or_ending(script, pytestconfig):
    command = [sys.executable, "-c", LARGE_CALL + script]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=120).returncode == 0
