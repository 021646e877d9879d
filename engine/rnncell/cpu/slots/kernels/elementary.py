"""exp, log, powers and the trigonometric functions over vectors.

Unlike the activations they cover all of float32, with its infinities and NaN. Subnormal numbers
count as zero. The tests hold each to its error.
"""

import math
from collections.abc import Sequence
from typing import Any

from rnncell.cpu.emit.vector import F64, I32, I64, Emitter, Mask, Variable, Vec
from rnncell.cpu.kernels import activations

_SMALLEST_NORMAL = 2.0**-126
_SQRT_HALF_BITS = 0x3F3504F3
_FRACTION_BITS = 23
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_EXP_REACH = 100.0  # past it, exp is 0 or infinite
# Up to here, float64 finds an angle's remainder to float32's precision.
_LARGEST_REDUCED_ANGLE = 1e8
# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def builtin(name: str, x: Vec) -> Vec:
    """One of LLVM's own functions of a vector."""
    floats = x.emit.floats
    return Vec(x.emit, x.emit.call(f"llvm.{name}.v{floats.count}f32", floats, x.value))


def absolute(x: Vec) -> Vec:
    return builtin("fabs", x)


def is_nan(x: Vec) -> Mask:
    return Mask(x.emit, x.emit.builder.fcmp_unordered("uno", x.value, x.value))


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """The lowest power comes first."""
    total = x.emit.vec(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _power_of_two(exponent: Any, emit: Emitter) -> Vec:
    biased = emit.builder.add(exponent, emit.integers(127))
    return Vec.from_bits(emit, emit.builder.shl(biased, emit.integers(_FRACTION_BITS)))


def exp(x: Vec) -> Vec:
    """exp(x) = exp(rest) * 2**n, for a small rest."""
    emit = x.emit
    builder = emit.builder
    x = x.at_least(-_EXP_REACH).at_most(_EXP_REACH)
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    rest = activations.reduced(x, _ROUNDER - rounded)
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    # 2**n comes in two factors, so that the result overflows and underflows where it should.
    exponent = builder.sub(rounded.bits, emit.vec(_ROUNDER).bits)
    half = builder.ashr(exponent, emit.integers(1))
    return result * _power_of_two(half, emit) * _power_of_two(builder.sub(exponent, half), emit)


def expm1(x: Vec) -> Vec:
    of_negative = activations.elu(-absolute(x), x.emit.vec(1))
    return (x > 0).select(-of_negative * exp(x), of_negative)


def _log1p(x: Vec, terms: int) -> Vec:
    """By the series of 2 atanh(x / (2 + x))."""
    ratio = x / (x + 2)
    return ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(terms)])


def log(x: Vec) -> Vec:
    emit = x.emit
    builder = emit.builder
    # x = fraction * 2**exponent, with the fraction between the square roots of 1/2 and of 2.
    shift = emit.integers(_FRACTION_BITS)
    exponent = builder.ashr(builder.sub(x.bits, emit.integers(_SQRT_HALF_BITS)), shift)
    fraction = Vec.from_bits(emit, builder.sub(x.bits, builder.shl(exponent, shift)))
    whole = Vec(emit, builder.sitofp(exponent, emit.floats))
    result = whole.fma(math.log(2), _log1p(fraction - 1, terms=5))
    result = (x < _SMALLEST_NORMAL).select((x < 0).select(math.nan, -math.inf), result)
    return (x < math.inf).select(result, x)


def softplus(x: Vec) -> Vec:
    return x.at_least(0) + _log1p(exp(-absolute(x)), terms=8)


def power(x: Vec, y: Vec) -> Vec:
    size = absolute(x)
    result = (size.equals(1) | y.equals(0)).select(1, exp(y * log(size)))
    # A negative number has real powers only for whole exponents, and the odd ones are negative.
    is_whole = builtin("floor", y).equals(y)
    is_odd = is_whole & (builtin("floor", y * 0.5) < y * 0.5)
    is_negative = (x < 0) & (x > -math.inf)
    result = is_negative.select(is_whole.select(result, math.nan), result)
    return is_odd.select(result.with_sign_of(x), result)


def _sine(x: Vec, half_turns: float, name: str) -> Vec:
    """sin(x + half_turns * pi). LLVM's function of this name takes the huge angles."""
    emit = x.emit
    builder = emit.builder
    doubles = emit.vector_of(F64)
    angle = builder.fpext(x.value, doubles)
    rounder = doubles(1.5 * 2.0**52)  # adding it leaves the nearest integer in the low bits
    turned = builder.fadd(builder.fmul(angle, doubles(1 / math.pi)), doubles(half_turns))
    rounded = builder.fadd(turned, rounder)
    taken = builder.fsub(builder.fsub(rounded, rounder), doubles(half_turns))
    remainder = builder.fsub(angle, builder.fmul(taken, doubles(math.pi)))

    rest = Vec(emit, builder.fptrunc(remainder, emit.floats))  # within pi / 2 of zero
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    sine = (rest * _polynomial(rest * rest, series)).at_least(-1).at_most(1)
    count = builder.trunc(builder.bitcast(rounded, emit.vector_of(I64)), emit.vector_of(I32))
    sign = builder.shl(count, emit.integers(31))  # each half turn flips it
    result = Vec.from_bits(emit, builder.xor(sine.bits, sign))

    is_huge = absolute(x) > _LARGEST_REDUCED_ANGLE
    chosen = Variable(result)
    with emit.when(is_huge.any()):
        chosen.set(is_huge.select(builtin(name, x), result))
    return chosen.get()


def sin(x: Vec) -> Vec:
    return _sine(x, 0.0, "sin")


def cos(x: Vec) -> Vec:
    return _sine(x, 0.5, "cos")


def atan(x: Vec) -> Vec:
    # Take off 0, 45 or 90 degrees, which leaves at most 22.5 for the series.
    size = absolute(x)
    is_steep = size > math.tan(3 * math.pi / 8)
    is_middling = size > math.tan(math.pi / 8)
    rise = is_steep.select(-1, is_middling.select(size - 1, size))
    run = is_steep.select(size, is_middling.select(size + 1, 1))
    taken = is_steep.select(math.pi / 2, is_middling.select(math.pi / 4, 0))
    rest = rise / run
    series = [(-1) ** n / (2 * n + 1) for n in range(8)]
    return rest.fma(_polynomial(rest * rest, series), taken).with_sign_of(x)


def erf(x: Vec) -> Vec:
    size = absolute(x)
    square = x * x
    t = x.emit.vec(1) / size.fma(_ERF_SCALE, 1)
    far = 1 - t * _polynomial(t, _ERF_SERIES) * activations.exp(-square)
    # Near zero that formula cancels, and Taylor's series takes over.
    series = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    near = size * _polynomial(square, series) * (2 / math.sqrt(math.pi))
    return (size < 0.5).select(near, far).with_sign_of(x)
