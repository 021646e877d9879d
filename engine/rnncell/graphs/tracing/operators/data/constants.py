"""Operators whose results are known while tracing."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, Ints, operator
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, constant, dtype_of, stored


@operator("Constant")
def given(
    *,
    value: onnx.TensorProto | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> GraphTensor:
    if value is not None:
        return stored(value)
    current().allowance.allocate([len(value_floats or value_ints or ())], is_constant=True)
    for floats in (value_float, value_floats):
        if floats is not None:
            return constant(floats, np.float32)
    return constant(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape")
def filled(shape: Ints, *, value: onnx.TensorProto | None = None) -> GraphTensor:
    fill = constant(0, np.float32) if value is None else stored(value)
    return fill.reshape().broadcast_to(shape)


@operator("Shape")
def shape_of(x: GraphTensor, *, start: int = 0, end: int | None = None) -> GraphTensor:
    return constant(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: GraphTensor) -> GraphTensor:
    return constant(x.size, np.int64)


@operator("Range")
def range_(start: Array, limit: Array, delta: Array) -> GraphTensor:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    current().allowance.allocate([count], is_constant=True)
    return constant(start.item() + delta.item() * np.arange(count), start.dtype)


@operator("EyeLike")
def eye_like(x: GraphTensor, *, dtype: int | None = None, k: int = 0) -> GraphTensor:
    rows, columns = x.shape
    current().allowance.allocate(x.shape, is_constant=True)
    return constant(np.eye(rows, columns, k, bool), x.dtype if dtype is None else dtype_of(dtype))


@operator("NonZero")
def non_zero(x: Array) -> GraphTensor:
    if x.ndim == 0:
        raise NotTraceable("runtimes disagree on its result for a scalar")
    current().allowance.allocate([x.ndim, x.size], is_constant=True)
    return constant(np.nonzero(x), np.int64)


@operator("HannWindow")
def hann_window(size: int, *, periodic: int = 1, output_datatype: int = 1) -> GraphTensor:
    return _cosine_window([0.5, -0.5], size, periodic, output_datatype)


@operator("HammingWindow")
def hamming_window(
    size: int,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float | None = None,
    beta: float | None = None,
    call: Call,
) -> GraphTensor:
    usual = 25 / 46 if call.opset < 29 else 0.54
    first = usual if alpha is None else alpha
    second = 1 - usual if beta is None else beta
    return _cosine_window([first, -second], size, periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(size: int, *, periodic: int = 1, output_datatype: int = 1) -> GraphTensor:
    return _cosine_window([0.42, -0.5, 0.08], size, periodic, output_datatype)


def _cosine_window(terms: list[float], size: int, periodic: int, element_type: int) -> GraphTensor:
    current().allowance.allocate([len(terms), size], is_constant=True)
    angles = np.arange(size) * (2 * np.pi / (size if periodic else size - 1))
    window = sum(term * np.cos(order * angles) for order, term in enumerate(terms))
    return constant(window, dtype_of(element_type))
