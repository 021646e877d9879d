"""The handle: its life cycle, its queries and its refusals."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rnncell
from rnncell import Cell, StateError, TensorError
from tests import factories
from tests.engine import checks
from tests.engine.cases import DTYPES, dense
from tests.engine.checks import assert_same, outputs

LSTM = factories.descriptor(max_steps=8, max_batch=4)


def test_a_cell_without_weights_answers_queries_and_refuses_to_run():
    cell = Cell(LSTM)
    assert (cell.has_weights, cell.version, cell.warnings) == (False, None, [])
    assert cell.layout("x").shape == cell.layouts()["dx"].shape == (8, 4, 5)
    assert cell.work(8, 4) >= 8 * 4 * (5 + 7) * 28
    for call in (cell.weights, lambda: cell.forward(np.zeros((1, 1, 5)))):
        with pytest.raises(StateError, match="weights"):
            call()


def test_queries_on_a_cell_of_terabytes_allocate_nothing():
    cell = Cell(factories.descriptor("lstm", 65_536, 65_536, num_layers=64))
    assert cell.packed_nbytes > 2**42
    assert cell.workspace_size(steps=10**6, batch=10**4) > 2**50


def test_a_replaced_block_warns():
    with pytest.warns(rnncell.BlockingWarning, match="block_c=64 does not divide 5"):
        cell = Cell(factories.descriptor(hidden_size=64, weight_format="packed"))
    assert cell.warnings == ["block_c=64 does not divide 5, so 5 is used"]


def test_a_name_that_collides_is_refused_when_the_cell_is_made():
    with pytest.raises(rnncell.DescriptorError, match="'w'"):
        Cell(factories.descriptor(output_layers=[dense(7, 2, weight="w")]))


def test_refused_weights_leave_the_old_ones_serving():
    cell, inputs = factories.cell(LSTM), factories.inputs(LSTM)
    version, before = cell.version, cell.forward(**inputs).y
    with pytest.raises(TensorError, match="b holds NaN"):
        cell.set_weights(factories.weights(LSTM, seed=5) | {"b": np.full(28, np.nan)})
    assert cell.version == version
    assert_array_equal(cell.forward(**inputs).y, before)
    cell.set_weights(factories.weights(LSTM, seed=5))
    assert cell.version != version
    assert not np.array_equal(cell.forward(**inputs).y, before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_saved_cell_is_the_same_cell(tmp_path, dtype):
    descriptor = LSTM.replace(dtype=dtype, forget_bias=1.0, output_layers=[dense(7, 2)])
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    cell.save(tmp_path / "cell.safetensors")
    for data in ((tmp_path / "cell.safetensors").read_bytes(), cell.to_bytes()):
        copy = Cell.from_bytes(data)
        assert (copy.descriptor, copy.version) == (descriptor, cell.version)
        assert_same(copy.weights(), factories.weights(descriptor))
        assert_same(outputs(copy.forward(**inputs)), outputs(cell.forward(**inputs)))
    assert not Cell.from_bytes(Cell(descriptor).to_bytes()).has_weights


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": np.zeros((6, 3, 4))}, r"x .*5.*\(6, 3, 4\)"),
        ({"x": np.zeros((6, 5))}, r"x .*\(6, 5\)"),
        ({"x": 1.0}, "x "),
        ({"x": None}, "x "),
        ({"x": np.zeros((6, 3, 5), complex)}, "x .*complex"),
        ({"x": np.zeros((9, 3, 5))}, "max_steps"),
        ({"x": np.zeros((6, 5, 5)), "h0": None, "c0": None}, "max_batch"),
        ({"h0": np.zeros((3, 7))}, r"h0 .*\(1, 3, 7\).*\(3, 7\)"),
        ({"c0": np.zeros((1, 2, 7))}, r"c0 .*\(1, 3, 7\).*\(1, 2, 7\)"),
        ({"lengths": [1, 2]}, "lengths"),
        ({"lengths": [1, 2, 7]}, "lengths"),
        ({"lengths": [1, -1, 2]}, "lengths"),
        ({"lengths": np.uint64([1, 2**64 - 1, 2])}, "lengths"),
        ({"lengths": [1.5, 1, 2]}, "lengths must hold integers"),
        ({"attention": np.zeros((6, 3))}, "attention"),
        ({"output_dtype": "float64"}, "output_dtype"),
    ],
)
def test_a_wrong_argument_to_forward_is_refused_by_name(change, cause):
    with pytest.raises(TensorError, match=cause):
        factories.cell(LSTM).forward(**factories.inputs(LSTM) | change)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"attention": None}, "attention"),
        ({"attention": np.zeros((3, 6))}, "attention"),
        ({"c0": np.zeros((1, 3, 7))}, "c0"),
    ],
)
def test_an_augru_needs_its_attention_and_has_no_c(change, cause):
    descriptor = factories.descriptor("gru", attention=True)
    with pytest.raises(TensorError, match=cause):
        factories.cell(descriptor).forward(**factories.inputs(descriptor) | change)


@pytest.mark.parametrize("shape", [(6, 4, 6), (6, 1, 3, 4, 2), (6, 2, 2, 2, 3)])
def test_packed_input_must_have_the_descriptors_blocks(shape):
    fields = {"activation_format": "packed", "block_n": 2, "block_c": 2, "block_k": 7}
    with pytest.raises(TensorError, match="x "):
        factories.cell(factories.descriptor(input_size=6, **fields)).forward(np.zeros(shape))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"dy": np.zeros((5, 3, 7))}, r"dy .*\(6, 3, 7\).*\(5, 3, 7\)"),
        ({"dh_n": np.zeros((3, 7))}, "dh_n"),
        ({"dc_n": np.zeros((1, 3, 7))}, "dc_n"),
        ({"dy": np.zeros((6, 3, 7)), "dout": np.zeros((6, 3, 7))}, "dout"),
        ({"dy": np.zeros((6, 3, 7)), "kind": "update"}, "update"),
        ({"dy": np.zeros((6, 3, 7)), "accumulate": True}, "accumulate"),
    ],
)
def test_a_wrong_argument_to_backward_is_refused_by_name(arguments, cause):
    cell = factories.cell(factories.descriptor("gru"))
    result = cell.forward(**factories.inputs(cell.descriptor), train=True)
    with pytest.raises(TensorError, match=cause):
        cell.backward(result, **arguments)


def test_backward_needs_a_training_result_of_its_own_cell():
    cell, other = factories.cell(LSTM), factories.cell(LSTM.replace(input_size=4))
    upstream, inputs = {"dy": np.ones((6, 3, 7))}, factories.inputs(other.descriptor)
    with pytest.raises(StateError, match="train=True"):
        other.backward(other.forward(**inputs), **upstream)
    with pytest.raises(rnncell.Error, match="cell"):
        cell.backward(other.forward(**inputs, train=True), **upstream)
    foreign = checks.backward(other, inputs, upstream)
    with pytest.raises(TensorError, match="accumulate"):
        checks.backward(cell, factories.inputs(LSTM), upstream, accumulate=foreign)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Cell(LSTM, threads=0), "threads"),
        (lambda: Cell(LSTM, threads=1.5), "threads"),
        (lambda: Cell(LSTM, device="tpu"), "tpu"),
        (lambda: rnncell.set_num_threads(0), "threads"),
        (lambda: Cell(LSTM).scratch_size("update", steps=1, batch=1), "update"),
        (lambda: Cell(LSTM).scratch_size("forward", steps=-1, batch=1), "steps"),
        (lambda: Cell(LSTM).workspace_size(steps=9, batch=1), "max_steps"),
        (lambda: factories.cell(LSTM).binding(batch=5, max_steps=1), "max_batch"),
    ],
)
def test_other_wrong_calls_are_refused_by_name(call, cause):
    with pytest.raises(rnncell.Error, match=cause):
        call()


def test_a_cell_can_be_pickled_for_another_process():
    cell = factories.cell(factories.descriptor(), threads=np.int64(2))
    copy, x = pickle.loads(pickle.dumps(cell)), factories.inputs(cell.descriptor)["x"]
    assert (copy.version, copy.threads) == (cell.version, 2)
    np.testing.assert_array_equal(copy.forward(x).y, cell.forward(x).y)


def test_a_cell_with_other_weights_shares_the_plans_alone(monkeypatch):
    first, weights = factories.cell(LSTM), factories.weights(LSTM, seed=1)
    inputs = factories.inputs(LSTM)
    before, expected = (
        outputs(c.forward(**inputs)) for c in (first, factories.cell(LSTM, weights))
    )
    monkeypatch.setattr("rnncell.cpu.planning.planner.Program", None)
    second = first.with_weights(weights)
    assert_same(outputs(second.forward(**inputs)), expected)
    assert_same(outputs(first.forward(**inputs)), before)
    assert first.version != second.version


def test_gates_may_be_asked_for_by_name():
    descriptor = factories.descriptor(num_layers=2, direction="bidirectional")
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    every, names = cell.forward(**inputs, gates=True).gates, ["c_l1_reverse", "gate_f"]
    for given in names, iter(names), np.array(names):
        assert_same(cell.forward(**inputs, gates=given).gates, {n: every[n] for n in names})
    assert list(cell.forward(**inputs, gates="gate_f").gates) == ["gate_f"]
    for wrong in ["gate_r"], "hc", [1]:
        with pytest.raises(TensorError, match=r"gates must be a bool, or a list of .*gate_i"):
            cell.forward(**inputs, gates=wrong)
