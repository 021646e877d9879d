"""The interface that the service works on, as a cell shows it."""

import numpy as np
import pytest

import rnncell
from tests import factories, reference
from tests.engine.cases import STACKS, VARIANTS, dense, each, layer
from tests.engine.checks import assert_same

STREAMING = {name: VARIANTS[name] for name in ("rnn", "lstm", "lstm_projection", "augru")}
HEAD = {"output_layers": [dense(7, 3), layer("tanh")]}


def test_a_signature_names_the_tensors_with_their_open_sizes():
    signature = rnncell.Cell(factories.descriptor(activation_format="ntc", **HEAD)).signature
    assert list(signature.inputs) == ["x", "h0", "c0", "lengths"]
    assert signature.inputs["x"] == rnncell.TensorSpec("float32", ("N", "T", 5))
    assert signature.inputs["c0"] == rnncell.TensorSpec("float32", (1, "N", 7), is_optional=True)
    assert list(signature.outputs) == ["out", "h_n", "c_n"]
    assert signature.outputs["out"].shape == ("N", "T", 3)
    assert signature.states == {"h0": "h_n", "c0": "c_n"}


@each("fields", STREAMING)
def test_run_gives_the_references_results_by_name(fields):
    descriptor = factories.descriptor(**fields)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    expected = reference.forward(descriptor, factories.weights(descriptor), **inputs)
    outputs = cell.run(inputs)
    assert list(outputs) == list(cell.signature.outputs)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, getattr(expected, name), atol=1e-5)
    named = cell.run(inputs, ["h", "h_n"])
    assert list(named) == ["h", "h_n"]
    np.testing.assert_array_equal(named["h"], outputs["y"])


def test_run_refuses_names_that_do_not_fit():
    cell, x = factories.cell(factories.descriptor("gru")), np.zeros((2, 1, 5))
    with pytest.raises(rnncell.UnknownTensorError, match="no input 'train', only 'x', 'h0'"):
        cell.run({"x": x, "train": True})
    with pytest.raises(rnncell.TensorError, match="takes no c0"):
        cell.run({"x": x, "c0": x})
    with pytest.raises(rnncell.TensorError, match="needs x"):
        cell.run({})
    with pytest.raises(rnncell.UnknownTensorError, match="has no 'c_n'"):
        cell.run({"x": x}, ["c_n"])


@each("fields", STREAMING)
def test_steps_have_the_bits_of_one_run(fields):
    descriptor = factories.descriptor(num_layers=2, **fields)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, states=False)
    whole, streams = cell.run(inputs), cell.stream_signature
    states = np.zeros((3, streams.state_size), np.float32)
    for steps in slice(0, 1), slice(1, 6):
        out = cell.step({name: array[steps] for name, array in inputs.items()}, states)
        np.testing.assert_array_equal(out, whole["y"][steps])
    for name, view in streams.state_views(states).items():
        np.testing.assert_array_equal(view.swapaxes(0, 1), whole[cell.signature.states[name]])
    assert streams.output_ends_state
    np.testing.assert_array_equal(states[:, -out.shape[2] :], out[-1])


@each("stack", STACKS)
@pytest.mark.parametrize("width", [1, 40])
def test_a_cost_covers_the_memory_that_a_large_call_takes(stack, width):
    layers = {"input_layers": [dense(2, 300, "in")], "output_layers": [dense(width, 500)]}
    if stack.get("direction") == "bidirectional":
        layers["output_layers"] = [dense(2 * width, 500)]
    cell = rnncell.Cell(factories.descriptor("lstm", 300, width, **stack, **layers), threads=2)
    sizes = {"steps": 512, "batch": 96}
    results = sum(cell.layout(name, **sizes).nbytes for name in ("y", *cell.signature.outputs))
    shapes = {"x": (512, 96, 2)}

    cost = cell.cost(shapes)
    assert (cost.steps, cost.batch) == (512, 96)
    assert cost.nbytes >= results + cell.scratch_size("forward", **sizes)
    assert 4 * cost.values >= results - cell.layout("y", **sizes).nbytes
    training = cell.workspace_size(**sizes) + cell.scratch_size("backward", **sizes)
    assert cell.backward_cost(shapes).nbytes >= results + training


def test_a_cell_that_needs_lengths_refuses_sequences_without_them_but_streams():
    plain = factories.descriptor()
    cell, x = factories.cell(plain.replace(needs_lengths=True)), factories.inputs(plain)["x"]
    for call in lambda: cell.forward(x), lambda: cell.run({"x": x}):
        with pytest.raises(rnncell.TensorError, match="masks its padding, so give lengths"):
            call()
    binding = cell.binding(batch=3, max_steps=6)
    binding.bind("x", x)
    binding.bind("y", np.empty((6, 3, 7), np.float32))
    with pytest.raises(rnncell.StateError, match="masks its padding, so give lengths"):
        binding.execute()

    expected = factories.cell(plain).forward(x).y
    np.testing.assert_array_equal(cell.forward(x, lengths=[6, 6, 6]).y, expected)
    states = np.zeros((3, cell.stream_signature.state_size), np.float32)
    np.testing.assert_array_equal(cell.step({"x": x}, states), expected)


@pytest.mark.parametrize(
    ("fields", "names"),
    [({}, ["dx", "dh0", "dc0"]), (VARIANTS["augru"], ["dx", "dattention", "dh0"])],
)
def test_differentiate_gives_the_gradients_of_the_inputs_by_name(fields, names):
    descriptor = factories.descriptor(**fields)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    dy = np.ones((6, 3, 7))
    expected = cell.backward(cell.forward(**inputs, train=True), dy)
    assert_same(
        cell.differentiate(inputs | {"dy": dy}).data, {n: getattr(expected, n) for n in names}
    )
    assert cell.differentiate(inputs | {"dy": dy}, "weights").data == {}
