"""Arithmetic, comparisons, logic and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx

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
    Tensor,
    apply,
    begin_operation,
    constant,
    dtype_of,
)


def _sign(x: Tensor) -> Tensor:
    return where(x > 0, number(1, x), where(x < 0, -1, x))  # keeps 0 and NaN


def _asin(x: Tensor) -> Tensor:
    return apply("atan", x / sqrt((1 - x) * (x + 1)))


def _sinh(x: Tensor) -> Tensor:
    return (apply("expm1", x) - apply("expm1", -x)) * 0.5


def _acosh(x: Tensor) -> Tensor:
    return log(x + sqrt(x - 1) * sqrt(x + 1))


def _asinh(x: Tensor) -> Tensor:
    size = abs(x)
    hypotenuse = where(size > 1e18, size, sqrt(x * x + 1))  # the square would overflow
    return _sign(x) * log(size + hypotenuse)


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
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

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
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
def unary(x: Tensor, *, call: Call) -> Tensor:
    return _UNARY[call.node.op](x)


@operator(*_BINARY)
def binary(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    return _BINARY[call.node.op](a, b)


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers round towards zero."""
    if not a.is_integer:
        return a / b
    _require_divisor(b)
    if a.is_constant and b.is_constant:
        return constant((a - _known_remainder(np.fmod, a, b)).known() // b.known(), a.dtype)
    # Below 2**24, a rounded quotient never reaches the next integer.
    return cast(as_floats(a) / as_floats(b), a.dtype)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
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


def _require_divisor(b: Tensor) -> None:
    require(~b.equals(0), "it divides an integer by zero", is_bad_input=True)


def _known_remainder(function: np.ufunc, a: Tensor, b: Tensor) -> Tensor:
    begin_operation(np.broadcast_shapes(a.shape, b.shape), [])
    return constant(function(a.known(), b.known("its divisor")), a.dtype)


@operator("Pow")
def raise_to(x: Tensor, exponent: Tensor) -> Tensor:
    if not x.is_integer:
        return power(x, cast(exponent, x.dtype))
    if not x.is_constant or not exponent.is_constant:
        raise NotTraceable(f"it is not compiled for {x.dtype}")
    return cast(power(cast(x, np.float64), cast(exponent, np.float64)), x.dtype)


@operator("Max")
def largest(*tensors: Tensor) -> Tensor:
    return functools.reduce(maximum, tensors)


@operator("Min")
def smallest(*tensors: Tensor) -> Tensor:
    return functools.reduce(minimum, tensors)


@operator("Sum")
def total(*tensors: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, tensors)


@operator("Mean")
def average(*tensors: Tensor) -> Tensor:
    return total(*tensors) / len(tensors)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if min is not None:
        x = maximum(x, min.reshape() if isinstance(min, Tensor) else min)
    if max is not None:
        x = minimum(x, max.reshape() if isinstance(max, Tensor) else max)
    return x


@operator("Where")
def select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return where(condition, if_true, if_false)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN.
    is_negative = x.equals(-math.inf if detect_negative else math.nan)
    return is_negative | x.equals(math.inf if detect_positive else math.nan)


@operator("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    del saturate, round_mode  # they are for 8-bit floats, which `dtype_of` refuses
    if to == onnx.TensorProto.FLOAT16 and x.is_constant:
        x = cast(x, np.float16)
    return cast(x, dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    del saturate, round_mode  # as for Cast
    return cast(x, like.dtype)
