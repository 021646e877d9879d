"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, operator
from rnncell.graphs.tracing.values.arithmetic import (
    as_floats,
    cast,
    exp,
    log,
    maximum,
    minimum,
    number,
    power,
    require,
    sqrt,
    where,
)
from rnncell.graphs.tracing.values.tensors import (
    GraphTensor,
    apply,
    begin_operation,
    constant,
    dtype_of,
)


def _sign(x: GraphTensor) -> GraphTensor:
    return where(x > 0, number(1, x), where(x < 0, -1, x))  # keeps 0 and NaN


def _asin(x: GraphTensor) -> GraphTensor:
    return apply("atan", x / sqrt((1 - x) * (x + 1)))


def _sinh(x: GraphTensor) -> GraphTensor:
    return (apply("expm1", x) - apply("expm1", -x)) * 0.5


def _acosh(x: GraphTensor) -> GraphTensor:
    return log(x + sqrt(x - 1) * sqrt(x + 1))


def _asinh(x: GraphTensor) -> GraphTensor:
    size = abs(x)
    hypotenuse = where(size > 1e18, size, sqrt(x * x + 1))  # the square would overflow
    return _sign(x) * log(size + hypotenuse)


_UNARY: dict[str, Callable[[GraphTensor], GraphTensor]] = {
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Sign": _sign,
    "Reciprocal": lambda x: 1 / x,
    "IsNaN": lambda x: ~x.equals(x),
    "Tan": lambda x: apply("sin", x) / apply("cos", x),
    "Asin": _asin,
    "Acos": lambda x: math.pi / 2 - _asin(x),
    "Sinh": _sinh,
    "Cosh": lambda x: (exp(x) + exp(-x)) * 0.5,
    "Asinh": _asinh,
    "Acosh": _acosh,
    "Atanh": lambda x: log((x + 1) / (1 - x)) * 0.5,
}
for _name in ("Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Atan", "Erf", "Floor", "Ceil", "Round"):
    _UNARY[_name] = functools.partial(apply, _name.lower())

_BINARY: dict[str, Callable[[GraphTensor, GraphTensor], GraphTensor]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Equal": lambda a, b: a.equals(b),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: ~a.equals(b),
}


@operator(*_UNARY)
def unary(x: GraphTensor, *, call: Call) -> GraphTensor:
    return _UNARY[call.node.op](x)


@operator(*_BINARY)
def binary(a: GraphTensor, b: GraphTensor, *, call: Call) -> GraphTensor:
    return _BINARY[call.node.op](a, b)


@operator("Div")
def divide(a: GraphTensor, b: GraphTensor) -> GraphTensor:
    """Integers round towards zero."""
    if not a.is_integer:
        return a / b
    _require_divisor(b)
    if a.is_constant and b.is_constant:
        return constant((a - _known_remainder(np.fmod, a, b)).known() // b.known(), a.dtype)
    # Below 2**24, a rounded quotient never reaches the next integer.
    return cast(as_floats(a) / as_floats(b), a.dtype)


@operator("Mod")
def modulo(a: GraphTensor, b: GraphTensor, *, fmod: int = 0) -> GraphTensor:
    """The result has the sign of `b`, or with `fmod` that of `a`."""
    if not a.is_integer:  # a remainder from a rounded quotient can be far off
        a.known("a remainder of floats is not compiled, and its dividend")
    else:
        _require_divisor(b)
    if not a.is_integer or (a.is_constant and b.is_constant):
        return _known_remainder(np.fmod if fmod else np.mod, a, b)
    remainder = a - divide(a, b) * b
    if fmod:
        return remainder
    has_wrong_sign = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return remainder + where(has_wrong_sign, b, 0)


def _require_divisor(b: GraphTensor) -> None:
    require(~b.equals(0), "it divides an integer by zero", is_bad_input=True)


def _known_remainder(function: np.ufunc, a: GraphTensor, b: GraphTensor) -> GraphTensor:
    begin_operation(np.broadcast_shapes(a.shape, b.shape), [])
    return constant(function(a.known(), b.known("its divisor")), a.dtype)


@operator("Pow")
def raise_to(x: GraphTensor, exponent: GraphTensor) -> GraphTensor:
    if not x.is_integer:
        return power(x, cast(exponent, x.dtype))
    if not x.is_constant or not exponent.is_constant:
        raise NotTraceable(f"it is not compiled for {x.dtype}")
    return cast(power(cast(x, np.float64), cast(exponent, np.float64)), x.dtype)


@operator("Max")
def largest(*tensors: GraphTensor) -> GraphTensor:
    return functools.reduce(maximum, tensors)


@operator("Min")
def smallest(*tensors: GraphTensor) -> GraphTensor:
    return functools.reduce(minimum, tensors)


@operator("Sum")
def total(*tensors: GraphTensor) -> GraphTensor:
    return functools.reduce(GraphTensor.__add__, tensors)


@operator("Mean")
def average(*tensors: GraphTensor) -> GraphTensor:
    return total(*tensors) / len(tensors)


@operator("Clip")
def clip(
    x: GraphTensor, min: GraphTensor | float | None = None, max: GraphTensor | float | None = None
) -> GraphTensor:
    if min is not None:
        x = maximum(x, min.reshape() if isinstance(min, GraphTensor) else min)
    if max is not None:
        x = minimum(x, max.reshape() if isinstance(max, GraphTensor) else max)
    return x


@operator("Where")
def select(condition: GraphTensor, if_true: GraphTensor, if_false: GraphTensor) -> GraphTensor:
    return where(condition, if_true, if_false)


@operator("IsInf")
def is_infinite(
    x: GraphTensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> GraphTensor:
    # Nothing equals NaN.
    is_negative = x.equals(-math.inf if detect_negative else math.nan)
    return is_negative | x.equals(math.inf if detect_positive else math.nan)


@operator("Cast")
def cast_to(x: GraphTensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> GraphTensor:
    del saturate, round_mode  # they are for 8-bit floats, which `dtype_of` refuses
    if to == onnx.TensorProto.FLOAT16 and x.is_constant:
        x = cast(x, np.float16)
    return cast(x, dtype_of(to))


@operator("CastLike")
def cast_like(
    x: GraphTensor, like: GraphTensor, *, saturate: int = 1, round_mode: str = "up"
) -> GraphTensor:
    del saturate, round_mode  # as for Cast
    return cast(x, like.dtype)
