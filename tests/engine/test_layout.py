"""Layouts, against LIBXSMM's index formulas written out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from rnncell import TensorError
from rnncell.model.layouts import blocking_warnings, layout, layouts
from tests import factories
from tests.engine import strategies
from tests.engine.cases import dense, layer

C, K, BN, BC, BK = 18, 20, 2, 6, 4
PACKED = factories.descriptor(
    "lstm",
    C,
    K,
    activation_format="packed",
    weight_format="packed",
    block_n=BN,
    block_c=BC,
    block_k=BK,
)


def numbered(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(("name", "block"), [("x", BC), ("dx", BC), ("y", BK), ("gate_f", BK)])
def test_packed_sequences(name, block):
    packed = layout(PACKED, name, steps=3, batch=8)
    plain = numbered(packed.plain_shape)
    t, n, c = np.indices(plain.shape)
    assert packed.shape == (3, 8 // BN, plain.shape[2] // block, BN, block)
    assert_array_equal(packed.pack(plain)[t, n // BN, c // block, n % BN, c % block], plain)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "rows", "bc"), [("w", C, BC), ("r", K, BK)])
def test_packed_weights_and_their_transposes(name, rows, bc, dtype):
    descriptor = PACKED.replace(dtype=dtype)
    plain = numbered((rows, 4 * K))
    c, column = np.indices(plain.shape)
    j, k = divmod(column, K)
    if dtype == "float32":
        within, within_transposed = (c % bc, k % BK), (k % BK, c % bc)
    else:
        within, within_transposed = (c % bc // 2, k % BK, c % 2), (k % BK // 2, c % bc, k % 2)
    packed = layout(descriptor, name).pack(plain)
    transposed = layout(descriptor, f"{name}_t").pack(plain.T)
    assert_array_equal(packed[(j, k // BK, c // bc, *within)], plain)
    assert_array_equal(transposed[(j, c // bc, k // BK, *within_transposed)], plain)
    assert layout(descriptor, f"d{name}").shape == packed.shape


@pytest.mark.parametrize(
    ("fields", "name", "format", "axes", "shape"),
    [
        ({}, "w", "packed", "G Kb Cb bc bk", (4, 5, 3, 6, 4)),
        ({"kind": "rnn"}, "w", "packed", "Kb Cb bc bk", (5, 3, 6, 4)),
        ({"dtype": "bfloat16"}, "w", "packed", "G Kb Cb bc/2 bk pair", (4, 5, 3, 3, 4, 2)),
        ({"projection_size": 8}, "wp", "packed", "Pb Kb bk bp", (2, 5, 4, 4)),
        ({"projection_size": 8}, "r", "packed", "G Kb Pb bp bk", (4, 5, 2, 4, 4)),
        ({"weight_format": "ck"}, "w", "ck", "C GK", (18, 80)),
        ({"weight_format": "ck"}, "w_t", "ck", "GK C", (80, 18)),
        ({}, "db", "plain", "GK", (80,)),
        ({"peephole": True}, "p", "plain", "GK", (60,)),
        ({"num_layers": 2}, "dc_n", "plain", "LD N K", (2, 4, 20)),
        ({}, "lengths", "plain", "N", (4,)),
        ({"activation_format": "ntc"}, "x", "ntc", "N T C", (4, 3, 18)),
        ({"kind": "gru", "attention": True}, "attention", "tnc", "T N A", (3, 4, 1)),
        ({"output_layers": [layer("argmax")]}, "out", "tnc", "T N", (3, 4)),
        ({"output_layers": [layer("mean")]}, "out", "plain", "N K", (4, 20)),
        ({"output_layers": [dense(20, 8)]}, "dout", "packed", "T Nb Kb bn bk", (3, 2, 2, 2, 4)),
        ({"output_layers": [dense(20, 8)]}, "dfc.weight", "plain", "axis0 axis1", (8, 20)),
    ],
)
def test_shapes_and_axes(fields, name, format, axes, shape):
    found = layout(PACKED.replace(**fields), name, steps=3, batch=4)
    assert (found.format, found.axes, found.shape) == (format, tuple(axes.split()), shape)
    assert found.nbytes == np.empty(shape, found.dtype).nbytes


def test_every_tensor_of_libxsmm_has_a_layout():
    values = ["x", "h0", "c0", "y", "w", "r", "b"]
    rest = ["c", "dc_n", "w_t", "r_t", "gate_i", "gate_f", "gate_o", "gate_g", "tanh_c"]
    names = {*values, *("d" + name for name in values), *rest}
    assert len(names) == 23
    assert names <= layouts(PACKED, steps=2, batch=2).keys()
    assert layout(PACKED, "w").gates == ("i", "g", "f", "o")


@given(strategies.descriptors(), st.integers(0, 3), st.integers(0, 6))
def test_unpack_undoes_pack_and_the_view_agrees(descriptor, steps, batch):
    for each in layouts(descriptor, steps, batch).values():
        plain = numbered((*each.plain_shape, 2))[..., 0]
        packed = each.pack(plain)
        assert packed.shape == each.shape
        assert packed.flags.c_contiguous
        assert np.array_equal(each.unpack(packed), plain)
        assert np.shares_memory(each.blocked_view(plain), plain) or not plain.size


def test_a_block_that_does_not_divide_becomes_the_whole_axis():
    descriptor = PACKED.replace(block_c=4, block_k=3)
    assert layout(descriptor, "w").shape == (4, 1, 1, C, K)
    assert blocking_warnings(descriptor) == [
        "block_c=4 does not divide 18, so 18 is used",
        "block_k=3 does not divide 20, so 20 is used",
    ]
    assert blocking_warnings(descriptor.replace(weight_format="ck", activation_format="ntc")) == []


def test_block_n_warns_in_the_layout_of_that_batch():
    assert blocking_warnings(PACKED) == []
    odd = layout(PACKED, "x", steps=1, batch=3)
    assert odd.blocks == {"bn": 3, "bc": BC}
    assert odd.warnings == ("block_n=2 does not divide 3, so 3 is used",)


def test_an_odd_block_is_not_paired():
    descriptor = PACKED.replace(dtype="bfloat16", block_c=9)
    assert layout(descriptor, "w").shape == (4, 5, 2, 9, 4)
    assert blocking_warnings(descriptor) == ["a block of 9 rows is odd, so it is not paired"]


def test_steps_and_batch_default_to_the_maxima():
    bounded = factories.descriptor(max_steps=9, max_batch=4)
    assert layout(bounded, "y").shape == (9, 4, 7)
    assert layout(bounded, "y", steps=0).shape == (0, 4, 7)
    unbounded = layouts(factories.descriptor(), batch=2)
    assert {"w", "h0"} <= unbounded.keys()
    assert "y" not in unbounded


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "x", "steps": 2}, "pass batch, or give the descriptor max_batch"),
        ({"name": "x", "steps": 10, "batch": 1}, "steps is 10, but max_steps is 9"),
        ({"name": "x", "batch": -1}, "batch must be an integer of 0 or more, got -1"),
        ({"name": "x", "batch": 1.5}, "batch must be an integer"),
        ({"name": "c0"}, "no tensor 'c0'; it has x, dx"),
    ],
)
def test_a_wrong_query_is_refused(arguments, cause):
    with pytest.raises(TensorError, match=cause):
        layout(factories.descriptor("gru", max_steps=9), **arguments)


def test_pack_and_unpack_check_the_shape():
    w = layout(PACKED, "w")
    with pytest.raises(TensorError, match=r"plain shape \(18, 80\), got \(80, 18\)"):
        w.pack(np.zeros((80, 18)))
    with pytest.raises(TensorError, match="packed shape"):
        w.unpack(np.zeros((18, 80)))
