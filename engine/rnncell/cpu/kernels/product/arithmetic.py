"""How each number type multiplies: its weights' packing, its operand's form, its instruction.

A packed weight vector holds `group` neighbours along the depth for each of its lanes. An operand
is read 4 bytes at a time, which also hold `group` values. Sums are 32 bits wide in every type.
"""

import functools
from collections.abc import Callable
from typing import Any

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.vector import BF16, F16, I8, I16, Pointer, Variable, Vec, Word
from rnncell.cpu.targets import Dot, Target

# A quantised row has two floats before its codes.
_SCALE_AT = -8
_OFFSET_AT = -4


class Arithmetic:
    """float32, and the base of the narrow types that are widened in registers."""

    name = "float32"
    dtype = "float32"
    itemsize = 4
    group = 1
    scaled = False  # whether a panel starts with its columns' scales and sums
    convert: Callable[[Pointer, Pointer, Word], None] | None = None

    def weights(self, at: Pointer) -> Vec:
        return at.load()

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return operand.fma(weights, total)

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        """start + total. `opening` is 1 in the first depth tile and 0 in later ones."""
        return total + start


def _each_vector(row: Pointer, width: Word, visit: Callable[[Word, Vec], None]) -> None:
    """Visit a padded row's vectors, with zero in the lanes past its width."""
    emit = row.emit
    whole = width // emit.cpu.lanes
    for index in emit.range(0, whole):
        visit(index, (row + index * emit.vector_bytes).load())
    rest = width - whole * emit.cpu.lanes
    with emit.when(rest):
        visit(whole, emit.first_lanes(rest).select((row + whole * emit.vector_bytes).load(), 0))


def _widened(at: Pointer, element: Any, extend: str) -> Any:
    emit = at.emit
    return getattr(emit.builder, extend)(at.read(emit.vector_of(element)), emit.integers)


class WidenedBFloat16(Arithmetic):
    name = "bfloat16_widened"
    dtype = "bfloat16"
    itemsize = 2

    def weights(self, at: Pointer) -> Vec:
        emit = at.emit
        return Vec.from_bits(emit, emit.builder.shl(_widened(at, I16, "zext"), emit.integers(16)))


def converts_halves(target: Target) -> bool:
    return target.has("f16c") or target.has("aarch64")


class Float16(Arithmetic):
    name = dtype = "float16"
    itemsize = 2

    def weights(self, at: Pointer) -> Vec:
        emit = at.emit
        builder = emit.builder
        if converts_halves(emit.target):
            return Vec(emit, builder.fpext(at.read(emit.vector_of(F16)), emit.floats))
        # Move the fields into place and correct the exponent's bias. A subnormal is built as
        # 2**-14 more than its value, since the kernels treat float32 subnormals as zero.
        bits = _widened(at, I16, "sext")
        fields = builder.shl(builder.and_(bits, emit.integers(0x7FFF)), emit.integers(13))
        size = Vec.from_bits(emit, builder.add(fields, emit.integers((127 - 15) << 23)))
        size = (size < 2.0**-14).select(size * 2 - 2.0**-14, size)
        return size.with_sign_of(Vec.from_bits(emit, bits))


class WidenedInt8(Arithmetic):
    """The operand shrinks by the size of the codes, or a sum could overflow before it is scaled."""

    name = "int8_widened"
    dtype = "int8"
    itemsize = 1
    scaled = True

    def weights(self, at: Pointer) -> Vec:
        return Vec(at.emit, at.emit.builder.sitofp(_widened(at, I8, "sext"), at.emit.floats))

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        return (total * head.load()).fma(128, start)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        def shrink(index: Word, values: Vec) -> None:
            (target + index * source.emit.vector_bytes).store(values * (1 / 128))

        _each_vector(source, width, shrink)


class _Dotted(Arithmetic):
    def __init__(self, dot: Dot) -> None:
        self.dot = dot

    def _dot(self, total: Vec, operand: Vec, weights: Vec, sums: Any, element: Any) -> Vec:
        emit = total.emit
        emit.enable_target_features()
        cast = emit.builder.bitcast
        factors = [cast(v.value, emit.vector_of(element, self.group)) for v in (operand, weights)]
        return Vec.from_bits(
            emit, emit.call(self.dot.intrinsic, sums, cast(total.value, sums), *factors)
        )


class DotBFloat16(_Dotted):
    name = dtype = "bfloat16"
    itemsize = group = 2

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return self._dot(total, operand, weights, total.emit.floats, BF16)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        emit = source.emit
        emit.enable_target_features()

        def round_to_even(index: Word, values: Vec) -> None:
            halves = emit.builder.fptrunc(values.value, emit.vector_of(BF16))
            (target + index * (2 * emit.cpu.lanes)).write(halves)

        _each_vector(source, width, round_to_even)


class DotInt8(_Dotted):
    """A row is `scale * (code + offset)`, with 256 codes spread over its range and zero exact.

    A depth tile is far too short for its sum of 8-bit products to overflow 32 bits.
    """

    name = dtype = "int8"
    itemsize = 1
    group = 4
    scaled = True

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return self._dot(total, operand, weights, total.emit.integers, I8)

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        emit = total.emit
        scale = (row + _SCALE_AT).splat()
        offset = (row + _OFFSET_AT).splat() * opening
        column_sums = (head + emit.cpu.panel * emit.vector_bytes).load()
        codes = Vec(emit, emit.builder.sitofp(total.bits, emit.floats))
        return (offset.fma(column_sums, codes) * head.load()).fma(scale, start)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        emit = source.emit
        low, high, poison = (Variable(emit.vec(0)) for _ in range(3))

        def measure(_: Word, values: Vec) -> None:
            low.set(low.get().at_most(values))
            high.set(high.get().at_least(values))
            poison.set(poison.get() + (values - values))  # NaN from any value that is not finite

        _each_vector(source, width, measure)
        lowest = (low.get() + poison.get()).across(lambda a, b: a.at_most(b) + (b - b))
        highest = high.get().across(Vec.at_least)
        # Each end is halved first, so that a huge range cannot overflow.
        scale = (highest.fma(0.5, lowest * -0.5) / 127.5).at_least(1e-30)
        inverse = emit.vec(1) / scale
        rounder = 1.5 * 2**23  # adding it rounds to even, and leaves the integer in the low bits
        lowest_code = -128 if self.dot.signed else 0
        zero = (-lowest).fma(inverse, rounder + lowest_code)
        (target + _SCALE_AT).write(scale.first)
        (target + _OFFSET_AT).write((rounder - zero).first)

        def quantize(index: Word, values: Vec) -> None:
            codes = values.fma(inverse, zero).at_least(rounder + lowest_code)
            codes = codes.at_most(rounder + lowest_code + 255)
            narrow = emit.builder.trunc(codes.bits, emit.vector_of(I8))
            (target + index * emit.cpu.lanes).write(narrow)

        _each_vector(source, width, quantize)


@functools.cache
def arithmetic_for(dtype: str, target: Target = TARGET) -> Arithmetic:
    dot = target.dot(dtype)
    if dot:
        return {"bfloat16": DotBFloat16, "int8": DotInt8}[dtype](dot)
    widened = (Arithmetic, WidenedBFloat16, Float16, WidenedInt8)
    return next(kind() for kind in widened if kind.dtype == dtype)
