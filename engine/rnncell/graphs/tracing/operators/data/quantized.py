"""Weights that are stored as integers. Quantising at run time is left to ONNX Runtime."""

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import one_of, operator
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, constant, dtype_of


@operator("DequantizeLinear")
def dequantize(
    codes: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> GraphTensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    values = codes.astype(np.float64)
    if zero_point is not None:
        values = values - _spread(zero_point, codes, axis, block_size).astype(np.float64)
    return constant(values * _spread(scale, codes, axis, block_size), dtype)


@operator("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> GraphTensor:
    del saturate  # integers always saturate
    one_of("precision", precision, 0)
    if zero_point is None:
        zero_point = np.zeros((), dtype_of(output_dtype) if output_dtype else np.uint8)
    if zero_point.dtype.kind not in "iu":
        raise NotTraceable(f"it is not compiled for {zero_point.dtype}")
    steps = np.rint(x / _spread(scale, x, axis, block_size))
    codes = steps + _spread(zero_point, x, axis, block_size)
    limits = np.iinfo(zero_point.dtype.name)
    return constant(codes.clip(limits.min, limits.max), zero_point.dtype)


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point, given once, for each place of an axis, or for each block."""
    current().allowance.allocate(x.shape, is_constant=True)
    if parameter.size == 1:
        return np.broadcast_to(parameter.reshape(()), x.shape)
    places = np.arange(x.shape[axis])
    if block_size:
        others = np.delete(x.shape, axis).tolist()
        if np.delete(parameter.shape, axis).tolist() != others:
            raise NotTraceable("its blocks do not fit its input")
        return parameter.take(places // block_size, axis)
    shape = [1] * x.ndim
    shape[axis] = places.size
    return np.broadcast_to(parameter.reshape(shape), x.shape)
