"""Gradients, against finite differences of the reference and against PyTorch's autograd."""

import numpy as np
import pytest
from hypothesis import given, settings

import rnncell
from tests import factories, optional, reference
from tests.engine import checks, peers, strategies
from tests.engine.cases import FORMS, IN_TORCH, STACKS, TORCH_STACKS, VARIANTS, dense, each
from tests.engine.checks import assert_backward_matches, assert_close, assert_same, gradients

pytestmark = pytest.mark.usefixtures("eager_threads")


def problem(descriptor, steps=6, batch=4):
    """A cell, ragged inputs, and gradients for its results."""
    cell, inputs = (
        factories.cell(descriptor),
        factories.inputs(descriptor, steps, batch, ragged=True),
    )
    output = reference.forward(descriptor, factories.weights(descriptor), **inputs)
    return cell, inputs, factories.upstream(output)


@each("variant", VARIANTS)
def test_every_element_of_every_gradient(variant):
    descriptor = factories.descriptor(input_size=2, hidden_size=3, **variant)
    cell, inputs, upstream = problem(descriptor, steps=3, batch=3)
    weights = factories.weights(descriptor)
    found = checks.plain_gradients(cell, inputs, upstream)
    assert found.keys() == (weights | inputs).keys() - {"lengths"}
    expected = {n: reference.gradient(descriptor, weights, inputs, upstream, n) for n in found}
    assert_close(found, expected)


@each("stack", STACKS)
@each("variant", VARIANTS)
def test_every_variant_in_every_stack(variant, stack):
    assert_backward_matches(factories.descriptor(**variant, **stack), steps=4, threads=1)


@settings(max_examples=60)
@given(strategies.descriptors(), strategies.STEPS, strategies.BATCHES, strategies.THREADS)
def test_any_combination_of_sizes_formats_and_threads(descriptor, steps, batch, threads):
    assert_backward_matches(descriptor, steps, batch, threads)


@pytest.mark.parametrize(
    ("input_size", "hidden_size", "steps", "batch"),
    [(1, 1, 1, 1), (257, 126, 3, 2), (33, 257, 4, 19), (24, 40, 120, 11)],
)
@each("form", FORMS)
def test_any_size(form, input_size, hidden_size, steps, batch):
    descriptor = factories.descriptor(input_size=input_size, hidden_size=hidden_size, **form)
    assert_backward_matches(descriptor, steps, batch, ragged=False)


@each("stack", TORCH_STACKS)
@each("variant", IN_TORCH)
def test_autograd_agrees(variant, stack):
    torch = optional.module("torch")
    descriptor = factories.descriptor(input_size=21, hidden_size=70, **variant, **stack)
    module, cell = peers.torch_module(descriptor), rnncell.Cell(descriptor)
    cell.set_weights(module.state_dict())
    inputs, lengths = factories.inputs(descriptor, 11, 9), [4, 11, 1, 7, 7, 2, 11, 9, 10]
    result = cell.forward(**inputs, lengths=lengths, train=True)
    upstream = factories.upstream(result)
    found = cell.backward(result, **upstream)

    leaves = {name: torch.tensor(a).double().requires_grad_() for name, a in inputs.items()}
    results = peers.torch_forward(module, **leaves, lengths=lengths)[: len(upstream)]
    torch.autograd.backward(results, [torch.tensor(a).double() for a in upstream.values()])
    expected = {
        name: leaf.grad for name, leaf in (leaves | dict(module.named_parameters())).items()
    }
    actual = {name: getattr(found, "d" + name) for name in inputs} | found.weights("torch")
    assert_close(actual, expected)


@pytest.mark.parametrize("only", ["dy", "dh_n", "dc_n"])
def test_a_loss_on_one_result_alone(only):
    cell, inputs, upstream = problem(factories.descriptor(**STACKS["joined"]))
    zeros = {name: np.zeros_like(array) for name, array in upstream.items()}
    alone = {only: upstream[only]}
    checks.backward(cell, inputs, upstream)
    found = checks.plain_gradients(cell, inputs, alone)
    assert_same(found, checks.plain_gradients(cell, inputs, zeros | alone))
    assert found["w"].any()


@each("variant", VARIANTS)
def test_each_kind_gives_its_own_part(variant):
    cell, inputs, upstream = problem(factories.descriptor(**variant, **STACKS["joined"]))
    result = cell.forward(**inputs, train=True)
    data, weights, both = (
        cell.backward(result, **upstream, kind=kind) for kind in ("data", "weights", "all")
    )
    assert_same(weights.weights(), both.weights())
    assert weights.dx is None
    for name in ("dx", "dh0", "dc0", "dattention"):
        assert np.array_equal(getattr(data, name), getattr(both, name))
    with pytest.raises(rnncell.Error, match="kind"):
        data.weights()


@pytest.mark.parametrize("weight_format", ["ck", "packed"])
def test_gradients_overwrite_unless_asked_to_accumulate(weight_format):
    descriptor = factories.descriptor(
        **VARIANTS["lstm_everything"], weight_format=weight_format, output_layers=[dense(6, 2)]
    )
    cell, inputs, upstream = problem(descriptor)
    first = checks.backward(cell, inputs, upstream)
    once = gradients(first)
    assert_same(gradients(checks.backward(cell, inputs, upstream)), once)
    _, other_inputs, other_upstream = problem(descriptor, steps=3, batch=2)
    other = gradients(checks.backward(cell, other_inputs, other_upstream))
    total = gradients(checks.backward(cell, other_inputs, other_upstream, accumulate=first))
    assert_close(total, other | {name: once[name] + other[name] for name in cell.weights()})


@each("variant", VARIANTS)
def test_padding_affects_no_gradient_and_gets_none(variant):
    cell, inputs, upstream = problem(factories.descriptor(**variant, **STACKS["joined"]))
    clean = checks.plain_gradients(cell, inputs, upstream)
    padding = np.arange(6)[:, None] >= inputs["lengths"]
    for sequence in (inputs["x"], upstream["dy"], inputs.get("attention", inputs["x"])):
        sequence[padding] = np.nan
    assert_same(checks.plain_gradients(cell, inputs, upstream), clean)
    assert not clean["x"][padding].any()


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0)])
def test_an_empty_call_passes_the_state_gradients_through(steps, batch):
    cell, inputs, upstream = problem(factories.descriptor(num_layers=2), steps, batch)
    zeros = {name: np.zeros_like(a) for name, a in (cell.weights() | {"x": inputs["x"]}).items()}
    expected = zeros | {"h0": upstream["dh_n"], "c0": upstream["dc_n"]}
    assert_same(checks.plain_gradients(cell, inputs, upstream), expected)


def test_relu_has_no_slope_at_zero():
    descriptor = factories.descriptor("rnn", 1, 1, activation="relu")
    cell = factories.cell(descriptor, {"w": [[1.0]], "r": [[1.0]], "b": [0.0]})
    result = cell.forward([[[0.0], [1.0]]], train=True)
    assert cell.backward(result, np.ones((1, 2, 1))).dx.ravel().tolist() == [0, 1]


@each("form", FORMS)
def test_a_result_keeps_what_it_was_computed_from(form):
    descriptor = factories.descriptor(**form)
    cell, inputs, upstream = problem(descriptor)
    expected = checks.plain_gradients(cell, inputs, upstream)
    result = cell.forward(**inputs, train=True)
    for array in (*inputs.values(), result.y, result.h_n):
        array[...] = 1  # as a loader that reuses its buffers would, or a loss computed in place
    cell.set_weights(factories.weights(descriptor, seed=5))
    checks.backward(cell, factories.inputs(descriptor, 6, 4, seed=6), upstream)
    assert_same(gradients(cell.backward(result, **upstream)), expected)


@each("form", FORMS)
def test_threads_leave_the_gradients_close(form):
    descriptor = factories.descriptor(input_size=37, hidden_size=70, **form, **STACKS["joined"])
    for batch in (1, 40):
        _, inputs, upstream = problem(descriptor, 12, batch)
        alone, shared = (
            checks.plain_gradients(factories.cell(descriptor, threads=count), inputs, upstream)
            for count in (1, 3)
        )
        assert_close(shared, alone, 1e-6)
