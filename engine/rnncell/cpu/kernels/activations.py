"""Activations over vectors, and their slopes as functions of their results.

All are finite for any finite input, stay inside their range, and pass NaN on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rnncell.cpu.emit.vector import Vec

# Adding this rounds to an integer n, and leaves the exponent field of 2**n in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# exp stays a normal float32 within this of zero; further out its exponent field would wrap.
_REACH = 87.0
# (2**r - 1) / r for |r| <= 1/2, lowest power first: a minimax fit, within 5e-7 of its value.
_SERIES = (0.693147143, 0.240223511, 0.0555050029, 0.00966626484, 0.00133335386)
_SHORT_LOG_2 = 355 / 512  # near log(2), and so short that its multiples are exact


def reduced(x: Vec, minus_n: Vec, factor: float = 1) -> Vec:
    """x - n * log(2) / factor, in two steps of which the first is exact."""
    nearly = minus_n.fma(_SHORT_LOG_2 / factor, x)
    return minus_n.fma((math.log(2) - _SHORT_LOG_2) / factor, nearly)


def _exp_parts(x: Vec, factor: float = 1) -> tuple[Vec, Vec]:
    """(s, p) with exp(factor * x) = s + s * p, where s is a power of two."""
    emit = x.emit
    to_base_2 = factor / math.log(2)
    x = x.at_least(-_REACH / factor).at_most(_REACH / factor)
    rounded = x.fma(to_base_2, _ROUNDER)
    minus_n = _ROUNDER - rounded
    # Without FMA, x * to_base_2 would be rounded before n is taken off, and lose seven bits.
    r = x.fma(to_base_2, minus_n) if emit.cpu.fused else reduced(x, minus_n, factor) * to_base_2
    c0, c1, c2, c3, c4 = _SERIES
    square = r * r
    # Estrin's order: at batch 1, a step waits for each of these in sequence.
    fraction = square.fma(square.fma(r.fma(c4, c3), r.fma(c2, c1)), r * c0)
    return Vec.from_bits(emit, emit.builder.shl(rounded.bits, emit.integers(23))), fraction


def exp(x: Vec) -> Vec:
    power, fraction = _exp_parts(x)
    return power.fma(fraction, power)


def sigmoid(x: Vec) -> Vec:
    # Near 1 the sum is exact, so the result is rounded once. A forget gate's error compounds.
    odds = exp(x)
    return odds / (odds + 1)


def tanh(x: Vec) -> Vec:
    power, fraction = _exp_parts(x, 2)
    return power.fma(fraction, power - 1) / power.fma(fraction, power + 1)


def elu(x: Vec, alpha: Vec) -> Vec:
    power, fraction = _exp_parts(x)
    return (x > 0).select(x, power.fma(fraction, power - 1) * alpha)


@dataclass(frozen=True)
class VectorActivation:
    value: Callable[[Vec, Vec, Vec], Vec]  # of x, alpha and beta
    slope: Callable[[Vec, Vec], Vec]  # of the value and alpha


ACTIVATIONS = {
    "tanh": VectorActivation(lambda x, *_: tanh(x), lambda y, _: (-y).fma(y, 1)),
    "sigmoid": VectorActivation(lambda x, *_: sigmoid(x), lambda y, _: (-y).fma(y, y)),
    "relu": VectorActivation(lambda x, *_: x.at_least(0), lambda y, _: (y > 0).select(1, 0)),
    "leaky_relu": VectorActivation(
        lambda x, alpha, _: (x < 0).select(x * alpha, x),
        lambda y, alpha: (y > 0).select(1, alpha),
    ),
    "hard_sigmoid": VectorActivation(
        lambda x, alpha, beta: x.fma(alpha, beta).at_least(0).at_most(1),
        lambda y, alpha: ((y > 0) & (y < 1)).select(alpha, 0),
    ),
    "elu": VectorActivation(
        lambda x, alpha, _: elu(x, alpha), lambda y, alpha: (y > 0).select(1, y + alpha)
    ),
}
