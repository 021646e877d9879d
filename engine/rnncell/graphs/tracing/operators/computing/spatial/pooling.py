"""Pools."""

import functools
import math

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.computing.spatial.windows import slidings, windows
from rnncell.graphs.tracing.operators.registry import Ints, operator
from rnncell.graphs.tracing.values.algebra import mean, reduce
from rnncell.graphs.tracing.values.arithmetic import power
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, constant


class _Pool:
    """The attributes that all pools have."""

    def __init__(
        self,
        x: GraphTensor,
        kernel_shape: Ints,
        strides: Ints | None,
        dilations: Ints | None,
        pads: Ints | None,
        auto_pad: str,
        ceil_mode: int,
    ) -> None:
        if ceil_mode and auto_pad == "VALID":
            raise NotTraceable("runtimes disagree on ceil_mode with auto_pad=VALID")
        self.axes = slidings(x, kernel_shape, strides, dilations, pads, auto_pad)
        self.sources = [axis.sources(bool(ceil_mode)) for axis in self.axes]
        self.tap_axes = range(-len(self.axes), 0)
        for axis, table in zip(self.axes, self.sources, strict=True):
            if not axis.is_inside(table).any(1).all():
                raise NotTraceable("one of its windows holds nothing but padding")

    def counts(self, with_padding: bool) -> Array:
        """The taps of each window. Those beyond the padding, from ceil_mode, never count."""
        by_axis = [
            (table < axis.size + axis.after if with_padding else axis.is_inside(table)).sum(1)
            for axis, table in zip(self.axes, self.sources, strict=True)
        ]
        return np.asarray(functools.reduce(np.multiply.outer, by_axis))


@operator("MaxPool")
def max_pool(
    x: GraphTensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> GraphTensor:
    del storage_order  # it is for the output of indices, which is refused if anything reads it
    pool = _Pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    lowest = int(np.iinfo(x.dtype.name).min) if x.is_integer else -math.inf
    return reduce("maximum", windows(x, pool.sources, lowest), pool.tap_axes)


@operator("AveragePool")
def average_pool(
    x: GraphTensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> GraphTensor:
    pool = _Pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = reduce("add", windows(x, pool.sources, 0), pool.tap_axes)
    return sums * constant(1 / pool.counts(bool(count_include_pad)), x.dtype)


@operator("LpPool")
def lp_pool(
    x: GraphTensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> GraphTensor:
    pool = _Pool(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return power(reduce("add", windows(power(abs(x), p), pool.sources, 0), pool.tap_axes), 1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: GraphTensor) -> GraphTensor:
    return mean(x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: GraphTensor) -> GraphTensor:
    return reduce("maximum", x, range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: GraphTensor, *, p: int = 2) -> GraphTensor:
    return power(reduce("add", power(abs(x), p), range(2, x.ndim), keepdims=True), 1 / p)
