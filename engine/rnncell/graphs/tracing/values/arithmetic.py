"""Element-wise functions of tensors, casts, and conditions that their values must meet."""

import numpy as np
from numpy.typing import DTypeLike

from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.values.context import Check, current
from rnncell.graphs.tracing.values.tensors import (
    GraphTensor,
    Operand,
    apply,
    as_tensors,
    begin_operation,
    computed,
    constant,
    moved_together,
)


def maximum(a: Operand, b: Operand) -> GraphTensor:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> GraphTensor:
    return apply("minimum", a, b)


def sqrt(x: GraphTensor) -> GraphTensor:
    return apply("sqrt", x)


def exp(x: GraphTensor) -> GraphTensor:
    return apply("exp", x)


def log(x: GraphTensor) -> GraphTensor:
    return apply("log", x)


def power(x: GraphTensor, exponent: Operand) -> GraphTensor:
    """The usual exponents cost a multiplication or a root."""
    if isinstance(exponent, GraphTensor) and exponent.is_constant and exponent.size == 1:
        x = x.reshape(*np.broadcast_shapes(x.shape, exponent.shape))
        exponent = float(exponent.known().item())
    match exponent:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return sqrt(x)
        case -0.5:
            return 1 / sqrt(x)
        case -1:
            return 1 / x
    return apply("power", x, exponent)


def where(condition: GraphTensor, if_true: Operand, if_false: Operand) -> GraphTensor:
    choices, dtype = as_tensors([if_true, if_false])
    shape = np.broadcast_shapes(condition.shape, *(each.shape for each in choices))
    if condition.is_constant:
        return moved_together(lambda a, b: np.where(condition.known(), a, b), choices, shape)
    begin_operation(shape, [condition])
    data = [each.exact() for each in choices]
    return GraphTensor(current().builder.apply("where", condition.data, *data), dtype)


def cast(x: GraphTensor, dtype: DTypeLike) -> GraphTensor:
    wanted = np.dtype(dtype)
    if x.dtype == wanted:
        return x
    if not isinstance(x.data, SlotTensor):
        x.allocate(x.shape)
        return GraphTensor(x.data.astype(wanted), wanted)
    if wanted.kind == "b":
        return ~x.equals(0)
    if wanted.kind == "f" or np.can_cast(x.dtype, wanted):
        return GraphTensor(x.data, wanted)
    return computed(x.data if x.is_integer else x.data.builder.apply("trunc", x.data), wanted)


def as_floats(x: GraphTensor) -> GraphTensor:
    """Integers as float32, where that loses nothing."""
    return x if x.dtype.kind == "f" else cast(GraphTensor(x.exact(), x.dtype), np.float32)


def number(value: float, like: GraphTensor) -> GraphTensor:
    return constant(value, like.dtype)


def require(condition: GraphTensor, fault: str, *, is_bad_input: bool) -> None:
    """Refuse the graph now, or have the program check each run. `fault` says what is wrong."""
    tracing = current()
    if isinstance(condition.data, SlotTensor):
        check = Check(f"{tracing.place}: {fault}", is_bad_input)
        tracing.conditions.setdefault(check, []).append(condition.data)
    elif not condition.data.all():
        raise NotTraceable(fault)


def require_lengths(lengths: GraphTensor, steps: int) -> None:
    fits = (lengths >= 0) & (lengths <= steps)
    require(fits, f"its lengths must be from 0 to {steps}", is_bad_input=True)


def require_no_nan(x: GraphTensor) -> None:
    """Where NaN falls in an order is up to each runtime."""
    if not x.is_integer:
        require(x.equals(x), "it is given NaN", is_bad_input=False)
