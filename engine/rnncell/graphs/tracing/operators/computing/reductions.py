"""Operators that combine the elements along some axes."""

from collections.abc import Callable

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, Ints, operator
from rnncell.graphs.tracing.values.algebra import mean, reduce
from rnncell.graphs.tracing.values.arithmetic import exp, log, require_no_nan, sqrt, where
from rnncell.graphs.tracing.values.tensors import GraphTensor, concatenate, pad, positions


def _sum(x: GraphTensor, axes: Ints) -> GraphTensor:
    return reduce("add", x, axes, keepdims=True)


def _log_sum_exp(x: GraphTensor, axes: Ints) -> GraphTensor:
    largest = reduce("maximum", x, axes, keepdims=True)
    shift = where(abs(largest) < np.inf, largest, 0)  # infinity less itself would be NaN
    return log(_sum(exp(x - shift), axes)) + shift


# Each keeps the axes, with size 1.
_REDUCTIONS: dict[str, Callable[[GraphTensor, Ints], GraphTensor]] = {
    "ReduceSum": _sum,
    "ReduceMean": mean,
    "ReduceProd": lambda x, axes: reduce("multiply", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: reduce("maximum", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: reduce("minimum", x, axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: sqrt(_sum(x * x, axes)),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": lambda x, axes: log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
def reduction(
    x: GraphTensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    call: Call,
) -> GraphTensor:
    if not axes:
        axes = [] if noop_with_empty_axes else range(x.ndim)
    axes = sorted({range(x.ndim)[axis] for axis in axes})
    result = _REDUCTIONS[call.node.op](x, axes)
    return result if keepdims else result.moved(lambda elements: elements.squeeze(tuple(axes)))


@operator("ArgMax")
def arg_max(
    x: GraphTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> GraphTensor:
    x = x.moveaxis(axis, -1)
    size = x.shape[-1]
    if not size:
        raise NotTraceable("its axis is empty")
    require_no_nan(x)
    is_largest = x.equals(reduce("maximum", x, keepdims=True))
    if select_last_index:
        index = reduce("maximum", where(is_largest, positions(size), 0))
    else:
        index = reduce("minimum", where(is_largest, positions(size), size))
    return index[..., None].moveaxis(-1, axis) if keepdims else index


@operator("ArgMin")
def arg_min(
    x: GraphTensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> GraphTensor:
    return arg_max(-x, axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@operator("CumSum", "CumProd")
def cumulative(
    x: GraphTensor, axis: int, *, exclusive: int = 0, reverse: int = 0, call: Call
) -> GraphTensor:
    is_sum = call.node.op == "CumSum"
    order = -1 if reverse else 1
    x = x.moveaxis(axis, 0)[::order]
    if exclusive:
        x = pad(x, 0, 1, 0, 0 if is_sum else 1)[:-1]
    # After each round, an element holds the total of the last `2 * reach` up to itself.
    reach = 1
    while reach < x.shape[0]:
        joined = x[reach:] + x[:-reach] if is_sum else x[reach:] * x[:-reach]
        x = concatenate([x[:reach], joined], 0)
        reach *= 2
    return x[::order].moveaxis(0, axis)
