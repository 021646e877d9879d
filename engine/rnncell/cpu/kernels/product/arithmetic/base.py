"""The interface of a number type, and the parts that several types share."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from rnncell.cpu.emit.vector import Pointer, Vec, Word
from rnncell.cpu.targets import Dot
from rnncell.model.number_types import FLOAT_TYPES, Floats

DEPTH_TILE = 512  # lines of a panel that stay in L2, beside the next ones, while rows pass over

SCALE_AT = -8  # a quantised row has room for two floats before its codes. This is the first
ROUNDER = 1.5 * 2**23  # adding it rounds to even, and leaves the integer in the low bits

Encoded = tuple[NDArray[Any], list[NDArray[Any]]]  # weights in their type, and the head's rows


class Arithmetic:
    """float32, and the base of the narrow types."""

    name = "float32"
    dtype = "float32"
    itemsize = 4
    group = 1
    head_rows = 0  # of floats, before a panel's lines. The first has its columns' scales
    convert: Callable[[Pointer, Pointer, Word], None] | None = None

    @property
    def scaled(self) -> bool:
        return self.head_rows > 0

    def encode(self, weights: Floats) -> Encoded:
        """The first axis is the depth. A row of the head has the other axes."""
        return weights.astype(FLOAT_TYPES[self.dtype], copy=False), []

    def weights(self, at: Pointer) -> Vec:
        return at.load()

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return operand.fma(weights, total)

    def finish(self, total: Vec, start: Vec, row: Pointer, head: Pointer, opening: Vec) -> Vec:
        """start + total. `opening` is 1 in the first depth tile and 0 in later ones."""
        return total + start


class Dotted(Arithmetic):
    """A type that the CPU has a dot-product instruction for."""

    def __init__(self, dot: Dot) -> None:
        self.dot = dot

    def _dot(self, total: Vec, operand: Vec, weights: Vec, sums: Any, element: Any) -> Vec:
        emit = total.emit
        emit.enable_target_features(*self.dot.tuning)
        cast = emit.builder.bitcast
        factors = [cast(v.value, emit.vector_of(element, self.group)) for v in (operand, weights)]
        before = cast(total.value, sums)
        if self.dot.accumulates:
            return Vec.from_bits(emit, emit.call(self.dot.intrinsic, sums, before, *factors))
        products = emit.call(self.dot.intrinsic, sums, *factors)
        return Vec.from_bits(emit, emit.builder.add(before, products))


def each_vector(row: Pointer, width: Word, visit: Callable[[Word, Vec], None]) -> None:
    """Visit a padded row's vectors, with zero in the lanes past its width."""
    emit = row.emit
    whole = width // emit.cpu.lanes
    for index in emit.range(0, whole):
        visit(index, (row + index * emit.vector_bytes).load())
    rest = width - whole * emit.cpu.lanes
    with emit.when(rest):
        visit(whole, emit.first_lanes(rest).select((row + whole * emit.vector_bytes).load(), 0))


def widened(at: Pointer, element: Any, extend: str) -> Any:
    emit = at.emit
    return getattr(emit.builder, extend)(at.read(emit.vector_of(element)), emit.integers)
