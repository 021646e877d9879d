import subprocess
import sys

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rnnserve.wire import tensors
from rnnserve.wire.encodings import JSON, MSGPACK, json_pieces, msgpack_pieces
from tests.service.api import packed

SHAPES = arrays.array_shapes(min_side=1, max_side=3, max_dims=4)
ONE = packed(np.ones(1, np.float32)) | {"shape": [1]}


def test_the_wire_format_loads_neither_engine_nor_framework():
    modules = "encodings", "replies", "requests", "tensors"
    code = "; ".join(f"import rnnserve.wire.{module}" for module in modules)
    code += "; import sys; print({'numba', 'rnncell', 'fastapi', 'starlette'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@given(arrays.arrays(np.float32, SHAPES, elements={"allow_nan": False, "allow_infinity": False}))
def test_float32_keeps_its_bits_in_both_encodings(array):
    for encoding in JSON, MSGPACK:
        back = tensors.decode(encoding.decode(encoding.encode({"a": array.T}))["a"])
        assert (back.shape, back.tobytes()) == (array.T.shape, array.T.tobytes())


@given(st.sampled_from(sorted(tensors.DTYPES)), arrays.array_shapes(min_side=0, max_side=3))
def test_messagepack_agrees_with_another_implementation(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    assert MSGPACK.encode({"a": array}) == msgpack.packb({"a": packed(array)})
    back = tensors.decode(MSGPACK.decode(msgpack.packb(packed(array))))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, shape, array.tobytes())


@given(arrays.array_shapes(min_side=0, max_side=5, max_dims=4), st.integers(1, 30))
def test_json_in_pieces_is_the_same_text(shape, most):
    array = np.ones(shape, np.float32).cumsum().reshape(shape) + 0.5
    codes = tensors.Quantized(array.astype(np.uint8), 2.0)
    message = {'a"': array.T, "seq": [1, None], "more": {"b": array.astype("bfloat16"), "c": codes}}
    pieces = list(json_pieces(message, most))
    assert b"".join(pieces) == JSON.encode(message)
    assert max(piece.count(b".") for piece in pieces) <= most


def test_messagepack_in_pieces_is_the_same_message_and_copies_no_large_tensor():
    large = np.arange(6000, dtype=np.float32).reshape(2, -1)
    codes = tensors.Quantized(large.astype(np.uint8), 2.0)
    outputs = {"large": large, "strided": large.T, "codes": codes, "small": large[:, :2]}
    message = {"id": None, "outputs": outputs, "results": [{"seq": 1}], "version": "a"}
    pieces = list(msgpack_pieces(message, 2000))
    assert msgpack.unpackb(b"".join(pieces)) == msgpack.unpackb(MSGPACK.encode(message))
    views = [np.asarray(piece) for piece in pieces if isinstance(piece, memoryview)]
    assert len(views) == 3
    assert np.shares_memory(views[0], large)


def test_an_empty_tensor_counts_as_the_lists_that_json_writes():
    assert tensors.values_in([np.empty((10**6, 0, 1)), {"a": np.empty((2, 3))}]) == 10**6 + 6


def test_lists_are_integers_only_if_all_are():
    assert tensors.decode([[1], [2**40]]).tolist() == [[1], [2**40]]
    assert tensors.decode([1, 0.5]).dtype == np.float32


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0], [1.0, 2.0]], "differ in length"),
        ([[1.0], 2.0], "differ in length"),
        ([1.0, [2.0]], "expected numbers"),
        ([1.0, None], "got None"),
        (["1.5"], "got '1.5'"),
        ([True], "true or false"),
        ([0.1, True], "true or false"),
        ([0.1, False], "true or false"),
        ([[2], [True]], "true or false"),
        ([1e39], "overflows float32"),
        ([[[[[[[[[1.0]]]]]]]]], "at most 8 axes"),
        (3.0, "nested lists"),
        (ONE | {"dtype": "object"}, "dtype must be"),
        (ONE | {"shape": [-1, -1]}, "a size must be"),
        (ONE | {"shape": [2**30, 2**30]}, "data has 4"),
        (ONE | {"shape": [2**31 - 1, 2**31 - 1, 0], "data": ""}, "non-zero sizes"),
        (ONE | {"data": "not base64"}, "base64"),
        (ONE | {"data": [1.0]}, "data must be bytes"),
        (ONE | {"shift": 1}, "expected the keys"),
    ],
)
def test_bad_tensors_are_refused_by_cause(value, cause):
    with pytest.raises(ValueError, match=cause):
        tensors.decode(value)
