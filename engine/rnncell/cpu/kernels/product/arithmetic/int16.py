"""int16: 16-bit codes on both sides, scaled so that no 32-bit sum can overflow.

A row of the operand is `scale * codes`, and so is a column of the weights. A sum in integers covers
one *piece* of the depth: a depth tile, which has at most 1,024 values. The pieces are added as
floats. A scale is the smallest with which, before rounding,

- no code is above 32,767, and
- no piece is longer than 46,300, where a length is the root of the sum of squares.

Rounding moves each code by at most 1/2, and so a length by at most sqrt(1024) / 2 = 16. Measuring
in float32 can miss a length by 2 more. So a piece's codes are shorter than 46,340, on both sides.
By the Cauchy-Schwarz inequality, the sum of their products is then below 46,340 ** 2 < 2 ** 31 in
magnitude. That holds for every partial sum too, since no part is longer than its piece.
"""

from collections.abc import Callable

import numpy as np

from rnncell.cpu.emit.vector import I16, Pointer, Variable, Vec, Word
from rnncell.cpu.kernels.product.arithmetic.base import (
    DEPTH_TILE,
    ROUNDER,
    SCALE_AT,
    Arithmetic,
    Dotted,
    Encoded,
    each_vector,
    widened,
)
from rnncell.cpu.targets import Dot
from rnncell.model.number_types import Floats

_LARGEST_CODE = 32_767
_LONGEST_PIECE = 46_300
_SAFE_PEAK = 1e15  # above it or below its inverse, squares leave float32's range unless scaled
_LEAST_PEAK = 1e-30  # a row that stays below it gets the same scale, which is still a normal float


class _Int16(Arithmetic):
    dtype = "int16"
    itemsize = 2
    head_rows = 1

    @property
    def piece(self) -> int:
        """The values in a depth tile."""
        return DEPTH_TILE * self.group

    def encode(self, weights: Floats) -> Encoded:
        pieces = np.split(weights, range(self.piece, len(weights), self.piece))
        squares = [np.einsum("k...,k...->...", each, each, dtype=np.float64) for each in pieces]
        longest = np.sqrt(np.max(squares, axis=0))
        peak = np.maximum(weights.max(axis=0), -weights.min(axis=0))
        scales = np.maximum(peak / _LARGEST_CODE, longest / _LONGEST_PIECE).astype(np.float32)
        scales = np.maximum(scales, np.finfo(np.float32).tiny)
        return np.rint(weights / scales).astype(np.int16), [scales]

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        emit = total.emit
        codes = Vec(emit, emit.builder.sitofp(total.bits, emit.floats))
        return (codes * head.load()).fma((row + SCALE_AT).splat(), start)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        emit = source.emit
        # Each of the two limits allows some factor from values to codes, and the smaller one holds.
        peak, longest = _measure(source, width, self.piece, lambda values: values)
        by_peak = emit.vec(_LARGEST_CODE) / peak.at_least(_LEAST_PEAK)
        by_length = Variable(emit.vec(_LONGEST_PIECE) / longest)
        needs_scaling = (peak < 1 / _SAFE_PEAK) | (peak > _SAFE_PEAK)
        with emit.when(needs_scaling.any()):
            _, longest = _measure(source, width, self.piece, lambda values: values * by_peak)
            by_length.set(by_peak * (emit.vec(_LONGEST_PIECE) / longest))
        inverse = by_length.get().at_most(by_peak)
        (target + SCALE_AT).write((emit.vec(1) / inverse).first)

        def quantize(index: Word, values: Vec) -> None:
            codes = values.fma(inverse, ROUNDER).bits
            if self.group == 2:  # a lone code keeps its 4 bytes, of which the upper two are unread
                codes = emit.builder.trunc(codes, emit.vector_of(I16))
            (target + index * (emit.vector_bytes // self.group)).write(codes)

        each_vector(source, width, quantize)


def _measure(row: Pointer, width: Word, piece: int, scale: Callable[[Vec], Vec]) -> tuple[Vec, Vec]:
    """A scaled row's largest magnitude, and its longest piece's length. NaN shows in the second."""
    emit = row.emit
    peak, squares, waiting, most_squares = (Variable(emit.vec(0)) for _ in range(4))

    def visit(_: Word, values: Vec) -> None:
        values = scale(values)
        peak.set(peak.get().at_least(values.with_sign_of(emit.vec(1))))
        # Two sums take turns, so that a vector need not wait for the one before it.
        updated = values.fma(values, squares.get())
        squares.set(waiting.get())
        waiting.set(updated)

    last = (width - 1) // piece
    for index in emit.range(0, last + 1):
        squares.set(emit.vec(0))
        waiting.set(emit.vec(0))
        size = (last - index).choose(width - last * piece, piece)
        each_vector(row + index * (4 * piece), size, visit)
        total = (squares.get() + waiting.get()).across(Vec.__add__)
        most_squares.set(most_squares.get().at_least(total) + (total - total))
    return peak.get().across(Vec.at_least), most_squares.get().sqrt()


class DotInt16(_Int16, Dotted):
    group = 2

    def __init__(self, dot: Dot) -> None:
        super().__init__(dot)
        self.name = "int16" if dot.accumulates else "int16_added"

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return self._dot(total, operand, weights, total.emit.integers, I16)


class WidenedInt16(_Int16):
    """One product a lane, from 16 bits to 32. NEON does that and the addition in one `smlal`."""

    name = "int16_widened"

    def weights(self, at: Pointer) -> Vec:
        return Vec.from_bits(at.emit, widened(at, I16, "sext"))

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        emit = total.emit
        builder = emit.builder
        code = builder.trunc(builder.bitcast(operand.first, emit.integers.element), I16)
        codes = builder.sext(emit.broadcast(code), emit.integers)
        return Vec.from_bits(emit, builder.add(total.bits, builder.mul(codes, weights.bits)))
