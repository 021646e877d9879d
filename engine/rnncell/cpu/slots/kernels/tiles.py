"""The kernels of products: register tiles whose rows are found through tables.

The cells' tile (`cpu/kernels/product/tile.py`) cannot serve here. It walks an operand by strides,
where a convolution's window or a joined tensor needs a table, or else a copy. Its vectors hold
weights, where the wide form's hold runs. And it is called once for each tile, which a product of a
few dozen multiply-adds cannot afford.
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rnncell.cpu.emit.vector import Emitter, Pointer, Variable, Vec, Word
from rnncell.cpu.kernels.product.tile import WIDE
from rnncell.cpu.slots.kernels.instructions import InterpreterState, MultiplyTiles, Table
from rnncell.cpu.targets import Cpu

# narrow: an element of a row is a float, and a column of the tile is a vector of weights.
# wide: an element is a vector of runs, and a column is one weight.
# paired: the wide form of a product of two run-time tensors, where both are vectors of runs.
TileKind = Literal["narrow", "wide", "paired"]

_MOST_ROWS = 8  # each takes a general register for its address
_PREFETCH_BYTES = 1024  # how far ahead of the weights that a tile is reading


class TileShape(NamedTuple):
    kind: TileKind
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.rows}x{self.columns}"


def tile_shapes(cpu: Cpu) -> list[TileShape]:
    """A width that comes with some number of rows also comes with every smaller number."""
    narrow = itertools.product(range(1, _MOST_ROWS + 1), range(1, cpu.panel + 1))
    wide = itertools.product(range(1, cpu.panel + 1), (2, 4, 6, 8, 12, 16))
    paired = itertools.product(range(1, cpu.panel + 1), (3, 4))
    shapes = [
        *(TileShape("narrow", *shape) for shape in [*narrow, (1, WIDE)]),
        *(TileShape("wide", *shape) for shape in wide),
        *(TileShape("paired", *shape) for shape in paired),
    ]
    return [shape for shape in shapes if shape.rows * shape.columns <= cpu.tile_rows * cpu.panel]


def _each_tile(
    emit: Emitter, kind: TileKind, fields: MultiplyTiles[Word, Table]
) -> Iterator[tuple[Word, Word]]:
    """Blocks and strips. The side that is made of vectors is the larger, so it stays in L1."""
    if kind == "narrow":
        for strip in emit.range(0, fields.strips):
            for block in emit.range(0, fields.blocks):
                yield block, strip
    else:
        for block in emit.range(0, fields.blocks):
            for strip in emit.range(0, fields.strips):
                yield block, strip


def emit_tiles(shape: TileShape, emit: Emitter, machine: InterpreterState) -> None:
    fields: MultiplyTiles[Word, Table] = machine.fields(MultiplyTiles)
    rows = range(shape.rows)
    columns = range(shape.columns)

    def element(at: Pointer) -> Vec:
        return at.splat() if shape.kind == "narrow" else at.load()

    def weight(line: Pointer, column: int) -> Vec:
        if shape.kind == "wide":
            return (line + 4 * column).splat()
        return (line + emit.vector_bytes * column).load()

    arena = machine.arena
    memory = fields.weights_in_arena.choose(machine.weights_address, machine.arena_address)
    weights = memory.pointer + fields.weights
    tile_bytes = shape.columns * emit.vector_bytes
    line_bytes = 4 * shape.columns if shape.kind == "wide" else tile_bytes
    row_bytes = fields.strips * tile_bytes

    for block, strip in _each_tile(emit, shape.kind, fields):
        lines = weights + strip * fields.strip_bytes
        bias = [weight(lines, column) for column in columns]
        totals = [[Variable(start) for start in bias] for _ in rows]
        for segment in emit.range(0, fields.segments):
            bases = fields.bases.after((block * fields.segments + segment) * shape.rows)
            starts = [arena + bases[row] for row in rows]
            segment_lines = lines + fields.skipped[segment] * line_bytes
            for step in emit.range(fields.bounds[segment], fields.bounds[segment + 1]):
                offset = fields.steps[step]
                line = segment_lines + step * line_bytes
                if shape.kind == "wide" and shape.rows == 1:
                    # A lone row uses each weight once, and would wait for every line of them.
                    (line + _PREFETCH_BYTES).prefetch(into_l1=True)
                for row, column in _in_order(shape):
                    total = totals[row][column]
                    total.set(element(starts[row] + offset).fma(weight(line, column), total.get()))

        out = arena + fields.out + block * shape.rows * row_bytes + strip * tile_bytes
        for row, column in itertools.product(rows, columns):
            (out + row_bytes * row + column * emit.vector_bytes).store(totals[row][column].get())


def _in_order(shape: TileShape) -> list[tuple[int, int]]:
    """The sums, so that the shorter side stays in registers while the longer one passes."""
    sums = list(itertools.product(range(shape.rows), range(shape.columns)))
    return sums if shape.rows >= shape.columns else sorted(sums, key=lambda sum_: sum_[1])
