"""Forward in float32, against the float64 reference and the peers."""

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

from rnncell import Result
from tests import factories, optional, reference
from tests.engine import checks, peers, strategies
from tests.engine.cases import FORMS, IN_ONNX, IN_TORCH, STACKS, VARIANTS, each
from tests.engine.checks import assert_close, assert_forward_matches, assert_same, outputs

pytestmark = pytest.mark.usefixtures("eager_threads")


@each("stack", STACKS)
@each("variant", VARIANTS)
def test_every_variant_in_every_stack(variant, stack):
    assert_forward_matches(factories.descriptor(**variant, **stack), batch=4, threads=1)


@pytest.mark.parametrize(
    ("input_size", "hidden_size", "steps", "batch"),
    [
        (1, 1, 1, 1),
        (4, 126, 9, 1),
        (257, 128, 3, 2),
        (33, 257, 4, 19),
        (1100, 70, 2, 70),
        (40, 24, 700, 3),
    ],
)
@each("form", FORMS)
def test_any_size(form, input_size, hidden_size, steps, batch):
    descriptor = factories.descriptor(input_size=input_size, hidden_size=hidden_size, **form)
    assert_forward_matches(descriptor, steps, batch, ragged=False, states=False)


@settings(max_examples=150)
@given(strategies.descriptors(), strategies.STEPS, strategies.BATCHES, strategies.THREADS)
def test_any_combination_of_sizes_formats_and_threads(descriptor, steps, batch, threads):
    assert_forward_matches(descriptor, steps, batch, threads)


@pytest.mark.parametrize("threads", [1, 2])
@each("stack", STACKS)
def test_sequences_longer_than_the_cache_holds(stack, threads):
    descriptor = factories.descriptor("lstm", 20, 48, **stack)
    assert_forward_matches(descriptor, steps=150, batch=9, threads=threads)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
@pytest.mark.parametrize("activation_format", ["tnc", "ntc", "packed"])
def test_an_empty_call_returns_the_initial_state(activation_format, steps, batch):
    descriptor = factories.descriptor(**STACKS["joined"], activation_format=activation_format)
    inputs = factories.inputs(descriptor, steps, batch)
    found = checks.plain_outputs(factories.cell(descriptor), inputs)
    assert found["y"].shape == (steps, batch, 14)
    assert_array_equal(found["h_n"], inputs["h0"], strict=True)
    assert_array_equal(found["c_n"], inputs["c0"], strict=True)


@each("variant", VARIANTS)
def test_padding_affects_nothing_and_comes_out_zero(variant):
    descriptor = factories.descriptor(**variant, **STACKS["joined"])
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, batch=5, ragged=True)
    clean = outputs(cell.forward(**inputs))
    padding = np.arange(6)[:, None] >= inputs["lengths"]
    for name in {"x", "attention"} & inputs.keys():
        inputs[name][padding] = np.nan
    assert_same(outputs(cell.forward(**inputs)), clean)
    assert not clean["y"][padding].any()
    empty = inputs["lengths"] == 0
    assert_array_equal(clean["h_n"][:, empty], inputs["h0"][:, empty])


@each("variant", VARIANTS)
def test_nan_shows_in_its_own_row_only(variant):
    descriptor = factories.descriptor(**variant, num_layers=2)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, batch=5)
    expected = cell.forward(**inputs).y
    expected[2:, 3] = inputs["x"][2, 3, 1] = np.nan
    assert_array_equal(cell.forward(**inputs).y, expected)


@each("form", FORMS)
def test_huge_inputs_saturate_the_gates(form):
    descriptor = factories.descriptor(**form)
    weights, x = factories.weights(descriptor), factories.inputs(descriptor)["x"] * 1e30
    found = outputs(factories.cell(descriptor, weights).forward(x, gates=True))
    assert_close(found, outputs(reference.forward(descriptor, weights, x)))
    assert max(np.abs(found[name]).max() for name in found if name.startswith(("gate", "y"))) <= 1


def test_denormals_are_flushed_and_the_callers_mode_comes_back():
    descriptor = factories.descriptor("rnn", 1, 64, activation="relu")
    halving = {"w": np.zeros((1, 64)), "r": np.eye(64) / 2, "b": np.zeros(64)}
    for threads in (1, 2):
        cell = factories.cell(descriptor, halving, threads)
        y = cell.forward(np.zeros((130, 32, 1)), h0=np.ones((1, 32, 64))).y
        assert (y[125] == 2.0**-126).all()
        assert not y[126:].view(np.uint32).any()
        assert (y[125] / 2).view(np.uint32).all()


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@each(
    "disguise",
    {
        "wide": lambda array: array.astype(np.float64 if array.dtype.kind == "f" else np.uint8),
        "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
        "backwards": lambda array: array[::-1].copy()[::-1],
        "fortran": np.asfortranarray,
        "read_only": read_only,
        "big_endian": lambda array: array.astype(array.dtype.newbyteorder()),
        "lists": np.ndarray.tolist,
    },
)
def test_arrays_may_come_in_any_form(disguise):
    descriptor = factories.descriptor()
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    disguised = {name: disguise(array) for name, array in inputs.items()}
    assert_same(outputs(cell.forward(**disguised)), outputs(cell.forward(**inputs)))


def test_inputs_are_left_alone_and_results_belong_to_the_caller():
    descriptor = factories.descriptor()
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    first = outputs(cell.forward(**inputs, gates=True))
    copies = {name: array.copy() for name, array in first.items()}
    cell.forward(**factories.inputs(descriptor, seed=9), gates=True)
    assert_same(first, copies)
    assert_same(inputs, factories.inputs(descriptor, ragged=True))


@pytest.mark.parametrize("given_state", ["h0", "c0"])
def test_a_state_that_is_left_out_is_zero(given_state):
    descriptor = factories.descriptor(num_layers=2)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    partial = {"x": inputs["x"], given_state: inputs[given_state]}
    zeros = {name: np.zeros_like(array) for name, array in inputs.items()}
    cell.forward(**inputs)
    assert_same(outputs(cell.forward(**partial)), outputs(cell.forward(**zeros | partial)))


@pytest.mark.parametrize("activation_format", ["tnc", "ntc", "packed"])
def test_attention_may_leave_out_its_last_axis(activation_format):
    descriptor = factories.descriptor("gru", attention=True, activation_format=activation_format)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    arguments = checks.packed(cell, inputs, inputs["x"])
    flat = arguments | {"attention": arguments["attention"][..., 0]}
    assert_array_equal(cell.forward(**flat).y, cell.forward(**arguments).y)


@pytest.mark.parametrize("activation_format", ["ntc", "packed"])
def test_time_major_calls_ignore_the_format_and_max_batch(activation_format):
    descriptor = factories.descriptor()
    inputs = factories.inputs(descriptor, ragged=True)
    cell = factories.cell(descriptor.replace(activation_format=activation_format, max_batch=1))
    expected = factories.cell(descriptor).forward(**inputs)
    assert_same(outputs(cell.forward_time_major(**inputs)), outputs(expected))


@each("variant", IN_TORCH)
def test_pytorch_agrees(variant):
    torch = optional.module("torch")
    descriptor = factories.descriptor(input_size=21, hidden_size=34, **variant, **STACKS["joined"])
    module = peers.torch_module(descriptor, "float32")
    cell = factories.cell(descriptor)
    cell.set_weights(module.state_dict())
    tensors = {name: torch.tensor(array) for name, array in factories.inputs(descriptor).items()}
    with torch.no_grad():
        y, h_n, c_n = peers.torch_forward(module, **tensors, lengths=[4, 6, 1])
    found = outputs(cell.forward(**tensors, lengths=[4, 6, 1]))
    assert_close(found, outputs(Result(y, y, h_n, c_n)))


@each("variant", IN_ONNX)
def test_onnxruntime_agrees(variant):
    descriptor = factories.descriptor(**variant, direction="bidirectional")
    weights = factories.weights(descriptor)
    inputs = factories.inputs(descriptor) | {"lengths": np.array([4, 6, 1])}
    y, h_n, c_n = peers.onnxruntime_forward(descriptor, weights, **inputs)
    found = outputs(factories.cell(descriptor, weights).forward(**inputs))
    assert_close(found, outputs(Result(y, y, h_n, c_n)))


@pytest.mark.parametrize("bias", [4.0, 7.0, 12.0])
@pytest.mark.parametrize(("kind", "memory_gate"), [("lstm", 2), ("gru", 1)])
def test_5000_steps_drift_at_most_twice_as_far_as_pytorch(kind, memory_gate, bias):
    torch = optional.module("torch")
    descriptor = factories.descriptor(kind, 16, 32)
    weights = factories.weights(descriptor)
    weights["r"] *= 0.1  # or the long memory turns chaotic, and no precision would do
    weights["b"].reshape(-1, 32)[memory_gate] += bias
    inputs = factories.inputs(descriptor, steps=5000, batch=2)
    cell, module = factories.cell(descriptor, weights), peers.torch_module(descriptor, "float32")
    module.load_state_dict({name: torch.tensor(a) for name, a in cell.weights("torch").items()})
    with torch.no_grad():
        theirs = peers.torch_forward(module, **{n: torch.tensor(a) for n, a in inputs.items()})
    exact = reference.forward(descriptor, weights, **inputs).y
    error = np.abs(cell.forward(**inputs).y - exact).max()
    assert error <= 2 * np.abs(theirs[0].numpy() - exact).max()
