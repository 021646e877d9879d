"""Activations over vectors, and their slopes as functions of their results.

All are finite for any finite input, stay inside their range, and pass NaN on.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rnncell.kernels.vector import Vec

# Adding this rounds to an integer n, and leaves the exponent field of 2**n in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# exp(-87) is near the smallest normal float32, below which the exponent field would wrap.
_LOWEST = -87.0
# ln 2 in two parts; the first is short enough for its product with n to be exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2, lowest power first: a minimax fit.
_SERIES = (0.499999982, 0.166665436, 0.0416671999, 0.00836652068, 0.00138825216)


def _exp_parts(x: Vec) -> tuple[Vec, Vec]:
    """(s, p) with exp(x) = s + s * p, for x <= 0; s is a power of two."""
    emit = x.emit
    x = x.at_least(_LOWEST)
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    c0, c1, c2, c3, c4 = _SERIES
    square = r * r
    # Estrin's order: at batch 1 a step waits for this chain.
    series = square.fma(square.fma(c4, r.fma(c3, c2)), r.fma(c1, c0))
    power = Vec.from_bits(emit, emit.builder.shl(rounded.bits, emit.integers(23)))
    return power, square.fma(series, r)


def exp(x: Vec) -> Vec:
    """For x <= 0."""
    power, fraction = _exp_parts(x)
    return power.fma(fraction, power)


def sigmoid(x: Vec) -> Vec:
    # Near 1, subtracting the small tail rounds once. A forget gate's error there compounds.
    power, fraction = _exp_parts(-abs(x))
    tail = power.fma(fraction, power) / power.fma(fraction, power + 1)
    return (x > 0).select(1 - tail, tail)


def tanh(x: Vec) -> Vec:
    power, fraction = _exp_parts(abs(x) * -2)
    return (power.fma(fraction, power - 1) / power.fma(fraction, power + 1)).with_sign_of(x)


def elu(x: Vec, alpha: Vec) -> Vec:
    power, fraction = _exp_parts(x.at_most(0))
    return (x > 0).select(x, power.fma(fraction, power - 1) * alpha)


@dataclass(frozen=True)
class Activation:
    value: Callable[[Vec, Vec, Vec], Vec]  # of x, alpha and beta
    slope: Callable[[Vec, Vec], Vec]  # of the value and alpha


ACTIVATIONS = {
    "tanh": Activation(lambda x, *_: tanh(x), lambda y, _: (-y).fma(y, 1)),
    "sigmoid": Activation(lambda x, *_: sigmoid(x), lambda y, _: (-y).fma(y, y)),
    "relu": Activation(lambda x, *_: x.at_least(0), lambda y, _: (y > 0).select(1, 0)),
    "leaky_relu": Activation(
        lambda x, alpha, _: (x < 0).select(x * alpha, x),
        lambda y, alpha: (y > 0).select(1, alpha),
    ),
    "hard_sigmoid": Activation(
        lambda x, alpha, beta: x.fma(alpha, beta).at_least(0).at_most(1),
        lambda y, alpha: ((y > 0) & (y < 1)).select(alpha, 0),
    ),
    "elu": Activation(
        lambda x, alpha, _: elu(x, alpha), lambda y, alpha: (y > 0).select(1, y + alpha)
    ),
}
