"""The element-wise functions that maps and folds apply, by name."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from rnncell.cpu.emit.vector import Vec
from rnncell.cpu.kernels.activations import elu, sigmoid, tanh
from rnncell.cpu.slots.kernels import elementary
from rnncell.model import equations


class VectorFunction(NamedTuple):
    arity: int
    emit: Callable[..., Vec]
    cycles: int  # for each vector, roughly


def _maximum(a: Vec, b: Vec) -> Vec:
    return elementary.is_nan(b).select(b, a.at_least(b))


def _minimum(a: Vec, b: Vec) -> Vec:
    return elementary.is_nan(b).select(b, a.at_most(b))


def _gru(xr: Vec, hr: Vec, xu: Vec, hu: Vec, xn: Vec, hn: Vec, h: Vec) -> Vec:
    _, u, reset = equations.gru_gates(sigmoid, xr + hr, xu + hu, hn)
    return equations.gru_update(tanh, xn + reset, u, h, None)[0]


def _lstm_c(xi: Vec, hi: Vec, xg: Vec, hg: Vec, xf: Vec, hf: Vec, c: Vec) -> Vec:
    unused = c.emit.vec(0)  # LLVM drops the output gate
    return equations.lstm(sigmoid, tanh, tanh, (xi + hi, xg + hg, xf + hf, unused), c, None)[1]


def _lstm_h(xo: Vec, ho: Vec, c: Vec) -> Vec:
    return sigmoid(xo + ho) * tanh(c)


def _rounding(name: str) -> VectorFunction:
    return VectorFunction(1, functools.partial(elementary.builtin, name), 1)


def _function(emit: Callable[..., Vec], cycles: int = 1) -> VectorFunction:
    return VectorFunction(len(inspect.signature(emit).parameters), emit, cycles)


FUNCTIONS = {
    "abs": _function(elementary.absolute),
    "sqrt": _function(Vec.sqrt, 9),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "round": _rounding("rint"),
    "trunc": _rounding("trunc"),
    "exp": _function(elementary.exp, 6),
    "expm1": _function(elementary.expm1, 12),
    "log": _function(elementary.log, 10),
    "sin": _function(elementary.sin, 16),
    "cos": _function(elementary.cos, 16),
    "atan": _function(elementary.atan, 10),
    "erf": _function(elementary.erf, 16),
    "sigmoid": _function(sigmoid, 7),
    "tanh": _function(tanh, 7),
    "softplus": _function(elementary.softplus, 16),
    "add": _function(Vec.__add__),
    "subtract": _function(Vec.__sub__),
    "multiply": _function(Vec.__mul__),
    "divide": _function(Vec.__truediv__, 5),
    "power": _function(elementary.power, 24),
    "maximum": _function(_maximum),
    "minimum": _function(_minimum),
    "prelu": _function(lambda x, slope: (x < 0).select(x * slope, x)),
    "elu": _function(elu, 7),
    "less": _function(lambda a, b: (a < b).select(1, 0)),
    "less_equal": _function(lambda a, b: ((a < b) | a.equals(b)).select(1, 0)),
    "equal": _function(lambda a, b: a.equals(b).select(1, 0)),
    "multiply_add": _function(lambda a, b, c: a * b + c),
    "where": _function(lambda condition, a, b: condition.equals(0).select(b, a)),
    "gru": _function(_gru, 24),
    "lstm_c": _function(_lstm_c, 22),
    "lstm_h": _function(_lstm_h, 14),
}


def _composed(outer: VectorFunction, inner: VectorFunction) -> VectorFunction:
    def emit(*operands: Vec) -> Vec:
        return outer.emit(inner.emit(*operands[: inner.arity]), *operands[inner.arity :])

    return VectorFunction(inner.arity + outer.arity - 1, emit, inner.cycles + outer.cycles)


# (outer, inner): the function that does both in one pass, with the same roundings. The inner one's
# result is the outer one's first operand, and its operands come first.
FUSED = {("add", "multiply"): "multiply_add"}
for _outer, _inner in [
    ("add", "add"),
    ("add", "multiply_add"),
    ("multiply", "subtract"),
    ("multiply", "sigmoid"),
    ("multiply", "divide"),
    ("multiply_add", "divide"),
    ("maximum", "add"),
    ("prelu", "add"),
    ("prelu", "multiply_add"),
    ("exp", "subtract"),
    ("sigmoid", "add"),
    ("tanh", "add"),
    ("tanh", "multiply_add"),
]:
    FUSED[_outer, _inner] = f"{_outer}_of_{_inner}"
    FUNCTIONS[FUSED[_outer, _inner]] = _composed(FUNCTIONS[_outer], FUNCTIONS[_inner])
