"""bfloat16, float16, int16 and int8 products, and narrow types for inputs and results."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from rnncell import Quantization, Quantized, UnsupportedError
from tests import factories, reference
from tests.engine import checks, strategies
from tests.engine.cases import DTYPES, FORMS, STACKS, VARIANTS, conv, dense, each, layer
from tests.engine.checks import assert_backward_matches, assert_close, assert_same, outputs

pytestmark = pytest.mark.usefixtures("eager_threads")

NARROW = DTYPES[1:]
# A product may round its other operand too, by at most this share of a value (of a row's range,
# for the integers). Results are held to a few such roundings.
ROUNDING = {"bfloat16": 2**-8, "float16": 2**-11, "int16": 2**-12, "int8": 2**-8}


def rounded(matrix, dtype):
    """The nearest matrix that the type holds exactly. A column is an output channel."""
    if "float" in dtype:
        return matrix.astype(dtype).astype(np.float32)
    peak = np.abs(matrix).max(axis=0)
    if dtype == "int8":
        scale = peak / 127
    else:
        scale = np.maximum(peak / 32_767, np.linalg.norm(matrix, axis=0) / 46_300)
    return np.rint(matrix / scale) * scale


def assert_narrow_forward_matches(descriptor, steps=6, batch=4, threads=None):
    weights, dtype = factories.weights(descriptor), descriptor.dtype
    inputs = factories.inputs(descriptor, steps, batch, ragged=True)
    found = checks.plain_outputs(factories.cell(descriptor, weights, threads), inputs)
    narrowed = {name: rounded(a, dtype) if a.ndim == 2 else a for name, a in weights.items()}
    expected = outputs(reference.forward(descriptor, narrowed, **inputs), gates=False)
    assert_close(found, expected, 4 * ROUNDING[dtype])
    assert {array.dtype for array in found.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("dtype", NARROW)
@each("variant", VARIANTS)
def test_every_variant_in_every_type(variant, dtype):
    assert_narrow_forward_matches(factories.descriptor(**variant, **STACKS["joined"], dtype=dtype))


@pytest.mark.parametrize("dtype", NARROW)
@settings(max_examples=40)
@given(st.data(), strategies.STEPS, strategies.BATCHES, strategies.THREADS)
def test_any_combination_of_sizes_formats_and_threads(dtype, data, steps, batch, threads):
    descriptor = data.draw(strategies.descriptors(FORMS, dtype=dtype))
    assert_narrow_forward_matches(descriptor, steps, batch, threads)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(("input_size", "hidden_size", "batch"), [(257, 126, 1), (1101, 257, 35)])
def test_large_sizes(input_size, hidden_size, batch, dtype):
    descriptor = factories.descriptor("lstm", input_size, hidden_size, dtype=dtype)
    assert_narrow_forward_matches(descriptor, 3, batch)


def summing(input_size, w, **fields):
    """A cell whose y is relu(x @ w)."""
    size = w.shape[1]
    descriptor = factories.descriptor("rnn", input_size, size, activation="relu", **fields)
    return factories.cell(descriptor, {"w": w, "r": np.zeros((size, size)), "b": np.zeros(size)})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("size", [64, 4099, 65_536])
def test_no_partial_sum_saturates_or_loses_bits(size, dtype):
    x = np.ones((1, 2, size))
    x[0, :, 0] = 0  # so that int8 gives the ones its largest code
    x[0, 1] *= -1
    y = summing(size, np.ones((size, 1)) * [1, -1], dtype=dtype).forward(x).y
    assert_allclose(y[0], np.eye(2) * (size - 1), rtol=1e-6)


@pytest.mark.parametrize("size", [64, 1024, 4099, 65_536])
@pytest.mark.parametrize("batch", [2, 14])
def test_no_int16_sum_overflows_with_all_values_at_their_extremes(size, batch):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
    x = np.resize([signs, -signs], (1, batch, size))
    y = summing(size, signs[:, None] * [1, -1], dtype="int16").forward(x).y
    # Each side's codes are at least 46,300 / 32, and may all be half a step off.
    assert_allclose(y[0], np.resize(np.eye(2), (batch, 2)) * size, rtol=32 / 46_300)


def test_no_int16_sum_overflows_in_a_wide_step():
    size = 2100
    descriptor = factories.descriptor("rnn", 1, size, activation="relu", dtype="int16")
    weights = {"w": np.zeros((1, size)), "r": np.ones((size, size)), "b": np.zeros(size)}
    result = factories.cell(descriptor, weights).forward(np.zeros((2, 1, 1)), np.ones((1, 1, size)))
    assert_allclose(result.y[:, 0, 0], [size, size**2], rtol=2 * 32 / 46_300)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
def test_integers_scale_each_output_channel_and_each_row_and_step(dtype):
    rng = np.random.default_rng(0)
    w = rng.uniform(0, 1, (40, 5)) * np.logspace(-6, 6, 5)
    x = rng.uniform(0, 1, (3, 3, 40)) * np.logspace(-8, 8, 9).reshape(3, 3, 1)
    assert_allclose(summing(40, w, dtype=dtype).forward(x).y, x @ w, rtol=ROUNDING[dtype])


def test_int8_spends_all_its_codes_on_a_one_sided_row():
    x = np.arange(256.0).reshape(1, 1, 256)
    assert_allclose(summing(256, np.eye(256), dtype="int8").forward(x).y, x, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", ["int16", "int8"])
@pytest.mark.parametrize("value", [0.0, 3.0, 1e-37, 1e37])
def test_integers_take_constant_rows_and_zero_columns(value, dtype):
    cell = summing(4, np.ones((4, 1)) * [1, 0], dtype=dtype)
    y = cell.forward(np.full((1, 1, 4), value)).y
    assert_allclose(y.ravel(), [4 * value, 0], rtol=1e-5, atol=1e-30)


def test_float16_cells_take_inputs_beyond_float16():
    assert summing(1, np.ones((1, 1)), dtype="float16").forward([[[2.0**20]]]).y == 2.0**20


@pytest.mark.parametrize("dtype", NARROW)
@each("form", FORMS)
def test_nan_shows_in_its_own_row_only(form, dtype):
    descriptor = factories.descriptor(**form, num_layers=2, dtype=dtype)
    cell, x = factories.cell(descriptor), factories.inputs(descriptor, batch=5)["x"]
    expected = cell.forward(x).y
    expected[2:, 3] = x[2, 3, 1] = np.nan
    assert_array_equal(cell.forward(x).y, expected)


@pytest.mark.parametrize("dtype", NARROW)
def test_carried_state_stays_float32(dtype):
    descriptor = factories.descriptor(dtype=dtype)
    weights = factories.weights(descriptor)
    weights["b"][:7], weights["b"][14:21] = -40, 40  # nothing comes in, nothing is forgotten
    inputs = factories.inputs(descriptor, steps=20)
    assert_allclose(factories.cell(descriptor, weights).forward(**inputs).c_n, inputs["c0"], 1e-5)


@pytest.mark.parametrize("dtype", NARROW)
def test_the_first_input_product_may_have_its_own_type(dtype):
    w = np.random.default_rng(0).uniform(0, 1, (40, 5)).astype(np.float32)
    x = np.eye(40)[None]
    assert_array_equal(
        summing(40, w, dtype=dtype, input_product_dtype="float32").forward(x).y[0], w
    )
    narrow = summing(40, w, input_product_dtype=dtype).forward(x).y[0]
    assert_allclose(narrow, rounded(w, dtype), rtol=1e-6)


@pytest.mark.parametrize(
    ("cell_dtype", "layer_dtype", "expected"),
    [
        *((dtype, None, "float32" if dtype == "int8" else dtype) for dtype in NARROW),
        *(("float32", dtype, dtype) for dtype in NARROW),
        ("bfloat16", "float32", "float32"),
    ],
)
@each("product", {"dense": dense(9, 5, bias=None), "conv1d": conv(9, 5, 1, "fc", bias=None)})
def test_a_layer_may_have_its_own_type(product, cell_dtype, layer_dtype, expected):
    descriptor = factories.descriptor(
        "rnn",
        9,
        9,
        activation="relu",
        dtype=cell_dtype,
        output_layers=[product | {"dtype": layer_dtype}],
    )
    weights = factories.weights(descriptor) | {
        "w": np.eye(9),
        "r": np.zeros((9, 9)),
        "b": np.zeros(9),
    }
    out = factories.cell(descriptor, weights).forward(np.eye(9)[None]).out[0]
    assert_allclose(out, rounded(weights["fc.weight"].reshape(5, 9).T, expected), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "share"), [("bfloat16", 0.5), ("float16", 0.5), ("int16", 0.5), ("int8", 0.25)]
)
def test_packed_weights_shrink_with_their_type(dtype, share):
    descriptor = factories.descriptor("lstm", 256, 256)
    wide, narrow = (factories.cell(descriptor.replace(dtype=each)) for each in ("float32", dtype))
    assert narrow.packed_nbytes / wide.packed_nbytes == pytest.approx(share, abs=0.02)


SMOOTH = {name: VARIANTS[name] for name in (*FORMS, "lstm_peephole", "lstm_projection", "augru")}


@each("variant", SMOOTH)  # at a kink, a rounded value may rightly fall on the other side
def test_bfloat16_backward(variant):
    descriptor = factories.descriptor(
        input_size=21,
        hidden_size=33,
        **variant,
        **STACKS["joined"],
        dtype="bfloat16",
        input_layers=[dense(9, 21), layer("tanh")],
    )
    assert_backward_matches(descriptor, steps=5, batch=7, tolerance=2 * ROUNDING["bfloat16"])


def test_bfloat16_gradients_are_float32_in_the_paired_layout():
    descriptor = factories.descriptor("gru", 8, 12, dtype="bfloat16", weight_format="packed")
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor)
    dw = checks.backward(cell, inputs, {"dy": np.ones((6, 3, 12))}).weights()["w"]
    assert (dw.dtype, dw.shape) == (np.float32, (3, 1, 1, 4, 12, 2))
    assert (dw != rounded(dw, "bfloat16")).any()


@pytest.mark.parametrize("dtype", ["float16", "int16", "int8"])
@pytest.mark.parametrize("where", ["dtype", "input_product_dtype", "layer"])
def test_forward_only_types_refuse_backward_by_name(where, dtype):
    fields = {"output_layers": [dense(7, 2, dtype=dtype)]} if where == "layer" else {where: dtype}
    descriptor = factories.descriptor(**fields)
    with pytest.raises(UnsupportedError, match=dtype):
        checks.backward(factories.cell(descriptor), factories.inputs(descriptor), {})


def coded(array, dtype, shift):
    """The array as it is sent, and the values that this stands for."""
    if shift is None:
        return array.astype(dtype), array.astype(dtype).astype(np.float32)
    codes = np.clip(np.rint(array * 32 + shift), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Quantized(codes.astype(dtype), 32, shift), (codes - shift) / 32


@pytest.mark.parametrize(
    ("dtype", "shift"),
    [(np.float16, None), (ml_dtypes.bfloat16, None), ("uint8", 128), ("int8", -3)],
)
def test_inputs_and_results_may_be_narrow(dtype, shift):
    descriptor = factories.descriptor(output_layers=[dense(7, 2)])
    cell = factories.cell(descriptor)
    arrays = factories.inputs(descriptor) | {"dy": np.linspace(-5, 5, 36).reshape(6, 3, 2)}
    sent, meant = ({n: coded(a, dtype, shift)[side] for n, a in arrays.items()} for side in (0, 1))
    output_dtype = np.dtype(dtype).name if shift is None else Quantization(dtype, 32, shift)
    dy_sent, dy_meant = sent.pop("dy"), meant.pop("dy")
    found = cell.forward(**sent, train=True, output_dtype=output_dtype)
    plain = cell.forward(**meant, train=True)
    expected = outputs(plain)
    for name in ("y", "out"):
        narrow, _ = coded(expected[name], dtype, shift)
        expected[name] = narrow if shift is None else narrow.values
    assert_same(outputs(found), expected)
    assert_array_equal(cell.backward(found, dy_sent).dx, cell.backward(plain, dy_meant).dx)
