"""int8: weights with a scale for each output."""

import numpy as np

from rnncell.cpu.emit.vector import I8, Pointer, Variable, Vec, Word
from rnncell.cpu.kernels.product.arithmetic.base import (
    ROUNDER,
    SCALE_AT,
    Arithmetic,
    Dotted,
    Encoded,
    each_vector,
    widened,
)
from rnncell.model.number_types import Floats

_OFFSET_AT = SCALE_AT + 4


class _Int8(Arithmetic):
    dtype = "int8"
    itemsize = 1
    head_rows = 2  # each column's scale, and then the sum of its codes

    def encode(self, weights: Floats) -> Encoded:
        largest = np.abs(weights).max(axis=0)
        scales = np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)
        codes = np.rint(weights / scales).astype(np.int8)
        return codes, [scales, codes.sum(axis=0, dtype=np.int32)]


class WidenedInt8(_Int8):
    """The operand shrinks by the size of the codes, or a sum could overflow before it is scaled."""

    name = "int8_widened"

    def weights(self, at: Pointer) -> Vec:
        return Vec(at.emit, at.emit.builder.sitofp(widened(at, I8, "sext"), at.emit.floats))

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        return (total * head.load()).fma(128, start)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        def shrink(index: Word, values: Vec) -> None:
            (target + index * source.emit.vector_bytes).store(values * (1 / 128))

        each_vector(source, width, shrink)


class DotInt8(_Int8, Dotted):
    """A row is `scale * (code + offset)`, with 256 codes spread over its range and zero exact.

    A depth tile is far too short for its sum of 8-bit products to overflow 32 bits.
    """

    name = "int8"
    group = 4

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return self._dot(total, operand, weights, total.emit.integers, I8)

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        emit = total.emit
        scale = (row + SCALE_AT).splat()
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

        each_vector(source, width, measure)
        lowest = (low.get() + poison.get()).across(lambda a, b: a.at_most(b) + (b - b))
        highest = high.get().across(Vec.at_least)
        # Each end is halved first, so that a huge range cannot overflow.
        scale = (highest.fma(0.5, lowest * -0.5) / 127.5).at_least(1e-30)
        inverse = emit.vec(1) / scale
        lowest_code = -128 if self.dot.signed else 0
        zero = (-lowest).fma(inverse, ROUNDER + lowest_code)
        (target + SCALE_AT).write(scale.first)
        (target + _OFFSET_AT).write((ROUNDER - zero).first)

        def quantize(index: Word, values: Vec) -> None:
            codes = values.fma(inverse, zero).at_least(ROUNDER + lowest_code)
            codes = codes.at_most(ROUNDER + lowest_code + 255)
            narrow = emit.builder.trunc(codes.bits, emit.vector_of(I8))
            (target + index * emit.cpu.lanes).write(narrow)

        each_vector(source, width, quantize)
