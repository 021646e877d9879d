import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rnncell
from rnncell import Quantization, Quantized, TensorError
from rnncell.model.number_types import as_float32, as_indices, narrow
from tests import factories, optional
from tests.engine.cases import each

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@each(
    "value",
    {
        "float64": VALUES.astype(np.float64),
        "float16": VALUES.astype(np.float16),
        "bfloat16": VALUES.astype(ml_dtypes.bfloat16),
        "int16": VALUES.astype(np.int16),
        "big_endian": VALUES.astype(">f4"),
        "fortran": np.asfortranarray(VALUES),
        "unaligned": unaligned(VALUES),
        "lists": VALUES.tolist(),
        "quantized": Quantized((VALUES * 4 - 9).astype(np.int8), 4, -9),
    },
)
def test_real_numbers_become_dense_float32(value):
    array = as_float32("x", value)
    assert_array_equal(array, VALUES, strict=True)
    assert array.flags.c_contiguous
    assert array.flags.aligned


def test_a_fit_array_is_copied_only_on_request():
    assert as_float32("x", VALUES) is VALUES
    assert not np.shares_memory(as_float32("x", VALUES, copy=True), VALUES)


@pytest.mark.parametrize("value", [[1j], ["1"], [[1], [2, 3]], [None], [True], {"a": 1}, None])
def test_anything_else_is_refused(value):
    with pytest.raises(TensorError, match=r"^h0 "):
        as_float32("h0", value)


def test_pytorch_tensors_are_taken_or_explained():
    torch = optional.module("torch")
    assert_array_equal(as_float32("x", torch.tensor(VALUES).T), VALUES.T, strict=True)
    with pytest.raises(TensorError, match="detach"):
        as_float32("x", torch.ones(2, requires_grad=True))


@pytest.mark.parametrize("value", [[3, 1], np.uint8([3, 0, 1])[::2], unaligned(np.int64([3, 1]))])
def test_integers_become_dense_int64(value):
    array = as_indices("lengths", value)
    assert_array_equal(array, np.int64([3, 1]), strict=True)
    assert array.flags.c_contiguous
    assert array.flags.aligned


@pytest.mark.parametrize("value", [[1.0], [True], ["1"], [2**70]])
def test_indices_must_be_integers(value):
    with pytest.raises(TensorError, match="lengths must hold integers"):
        as_indices("lengths", value)


@pytest.mark.parametrize(
    ("dtype", "shift", "codes"),
    [("int8", 0, [0, 2, 2, -2, 127, -128, 127]), ("uint8", 1, [2, 2, 4, 0, 255, 0, 255])],
)
def test_codes_round_to_even_and_saturate(dtype, shift, codes):
    values = np.float32([0.25, 0.75, 1.25, -0.75, 500, -3e38, np.inf])
    quantized = narrow(values, Quantization(dtype, scale=2, shift=shift))
    assert_array_equal(quantized, np.array(codes, dtype), strict=True)


def test_nan_is_not_hidden_in_a_code():
    with pytest.raises(TensorError, match="NaN"):
        narrow(np.float32([np.nan]), Quantization("uint8", 1))


@pytest.mark.parametrize(("dtype", "ulp"), [("bfloat16", 2**-7), (np.float16, 2**-10)])
def test_narrow_floats_round_to_even(dtype, ulp):
    ties = np.float32([1 + ulp / 2, 1 + 3 * ulp / 2])
    assert_array_equal(narrow(ties, dtype), np.array([1, 1 + 2 * ulp], dtype), strict=True)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Quantization("int16", 1), "uint8 or int8"),
        (lambda: Quantization("int8", 0), "scale"),
        (lambda: Quantization("int8", "1"), "scale"),
        (lambda: Quantization("int8", 1, float("nan")), "shift"),
        (lambda: Quantized(VALUES, 1), "uint8 or int8, got float32"),
        (lambda: narrow(VALUES, "uint8"), "Quantization"),
    ],
)
def test_a_wrong_exchange_type_is_refused(make, cause):
    with pytest.raises(TensorError, match=cause):
        make()


def test_large_float16_arrays_convert_as_numpy_has_them():
    rnncell.precompile(factories.descriptor())
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for halves in every, every[3:], every.reshape(256, 256).T, unaligned(every):
        assert_array_equal(as_float32("x", halves), halves.astype(np.float32), strict=True)

    exact = np.sort(every[np.isfinite(every)]).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = np.float32([65519.9, 65520, -1e38, np.inf, np.nan, 1e-45])
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([extremes, exact, ties, *near, extremes])
    with np.errstate(over="ignore"):
        assert_array_equal(narrow(values, "float16"), values.astype(np.float16), strict=True)
