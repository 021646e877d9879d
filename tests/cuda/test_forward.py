"""The kernels against the float64 reference, in each way that they run."""

import itertools
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rnncell.model.number_types import FLOAT_TYPES
from tests import factories, reference
from tests.cuda.checks import WAYS, assert_matches, cell, force
from tests.engine.cases import FORMS, STACKS, VARIANTS, each
from tests.engine.checks import assert_close, assert_same, outputs

each_way = pytest.mark.parametrize("way", WAYS)
each_strategy = pytest.mark.parametrize("way", ["block", "stepwise"])


@each_strategy
@each("variant", VARIANTS)
def test_every_variant(monkeypatch, machine, way, variant):
    assert_matches(force(monkeypatch, machine, way, **variant))


@pytest.mark.slow
@each_way
@pytest.mark.parametrize(
    ("stack", "variant"),
    list(zip(STACKS, itertools.cycle(["lstm_everything", "augru_reset_first", "gru"]))),
)
def test_every_stack(monkeypatch, machine, way, stack, variant):
    assert_matches(force(monkeypatch, machine, way, **STACKS[stack], **VARIANTS[variant]))


@pytest.mark.slow
@each_way
def test_more_rows_than_run_at_once(monkeypatch, machine, way):
    descriptor = force(monkeypatch, machine, way, kind="gru", direction="bidirectional")
    assert_matches(descriptor, steps=2, batch=4 * machine.limits.processors + 3)


@each_way
def test_a_projection_wider_than_the_cell(monkeypatch, machine, way):
    sizes = {"hidden_size": machine.limits.warp - 1, "projection_size": machine.limits.warp + 2}
    assert_matches(force(monkeypatch, machine, way, **sizes), ragged=False, states=False)


@each_strategy
@pytest.mark.parametrize("activation_format", ["ntc", "packed"])
def test_formats(monkeypatch, machine, way, activation_format):
    blocks = {"block_n": 2, "block_c": 5, "block_k": machine.limits.warp + 3}
    formats = {"activation_format": activation_format, "weight_format": "packed", **blocks}
    fields = {"kind": "gru", "attention": True, "direction": "reverse", **formats}
    assert_matches(force(monkeypatch, machine, way, **fields), batch=4)


@pytest.mark.parametrize(("hidden_size", "batch"), [(1, 1), (12, 2), (40, 5)])
def test_the_way_that_the_planner_picks(machine, hidden_size, batch):
    assert_matches(factories.descriptor("lstm", 3, hidden_size), batch=batch, states=False)


class OnTheMachine(np.ndarray):
    """Like a GPU's arrays, it does not have numpy's own type."""


@each_strategy
def test_arrays_that_the_machine_holds_are_neither_moved_nor_changed(monkeypatch, simulator, way):
    descriptor = force(monkeypatch, simulator, way)
    made, inputs = cell(descriptor), factories.inputs(descriptor, 2, 2, ragged=True)
    expected = outputs(made.forward(**inputs))
    held = {name: np.array(array).view(OnTheMachine) for name, array in inputs.items()}
    monkeypatch.setattr(
        simulator, "holds", lambda value: any(np.shares_memory(value, a) for a in held.values())
    )
    moves = Mock(side_effect=np.copy)
    monkeypatch.setattr(simulator, "upload", moves)
    monkeypatch.setattr(simulator, "download", moves)
    assert_same(outputs(made.forward(**held)), expected)
    assert_same(held, inputs)
    assert [call.args[0].tolist() for call in moves.mock_calls] == [held["lengths"].tolist()] * 2


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("states", [False, True])
def test_an_empty_call_keeps_the_state(machine, steps, batch, states):
    descriptor = factories.descriptor(direction="bidirectional")
    assert_matches(descriptor, steps, batch, ragged=False, states=states)


@each_strategy
@pytest.mark.parametrize("variant", ["rnn_relu", "lstm_everything", "gru_reset_first_hard"])
def test_nan_stays_in_its_row_and_padding_is_ignored(monkeypatch, machine, way, variant):
    descriptor = force(monkeypatch, machine, way, **VARIANTS[variant])
    inputs = factories.inputs(descriptor, steps=2, batch=3) | {"lengths": [2, 1, 2]}
    clean = cell(descriptor).forward(**inputs)
    inputs["x"][0, 0, 0] = inputs["x"][1, 1] = np.nan
    dirty = cell(descriptor).forward(**inputs)
    assert np.isnan(dirty.y[:, 0]).all()
    for name, array in outputs(dirty).items():
        assert_array_equal(array[:, 1:], outputs(clean)[name][:, 1:], err_msg=name)


@each("form", FORMS)
def test_huge_inputs_give_finite_results(machine, form):
    descriptor = factories.descriptor(input_size=1, **form)
    x = np.float32([1e30, -1e30]).reshape(2, 1, 1)
    expected = outputs(reference.forward(descriptor, factories.weights(descriptor), x), gates=False)
    assert_close(outputs(cell(descriptor).forward(x)), expected)


@each_strategy
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_weights(monkeypatch, machine, way, dtype):
    descriptor = force(monkeypatch, machine, way, dtype=dtype, projection_size=4)
    weights, inputs = factories.weights(descriptor), factories.inputs(descriptor, steps=3)
    rounded = weights | {
        name: weights[name].astype(FLOAT_TYPES[dtype]) for name in ("w", "r", "wp")
    }
    expected = outputs(reference.forward(descriptor, rounded, **inputs), gates=False)
    # A GPU's matrix units also round x and h, to 11 bits.
    tolerance = 1e-5 if machine.arrays is np else 2**-10
    assert_close(outputs(cell(descriptor, weights).forward(**inputs)), expected, tolerance)
