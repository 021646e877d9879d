"""Register tiles for the step of a single row. They give the bits of those in `tile.py`.

Such a step is over in a few hundred cycles, so its pieces are added up in registers, and the tiles
are emitted straight into its loop. They serve the number types that multiply float32 rows.

The other tiles add a sum's first piece to a row of zeros, which turns -0 into 0. So these add 0.
"""

from typing import NamedTuple

from rnncell.cpu.emit.vector import Emitter, Pointer, Variable, Vec, Word
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.kernels.product.panels import line_bytes
from rnncell.cpu.targets import Cpu


class RowTile[W: (int, Word)](NamedTuple):
    """Some columns of `a @ weights`, for one row."""

    a: W
    panel: W
    panel_stride: W
    lines: W
    out: W


def widest(cpu: Cpu) -> int:
    """The most vectors that `emit_whole` takes."""
    return 4 * cpu.panel if cpu.panel > 2 else 12  # half of 32 registers, or most of 16


class _Sums:
    """The running sums of some rows over some vectors of columns."""

    def __init__(
        self, arithmetic: Arithmetic, tile: RowTile[Word], vectors: int, rows: list[Word]
    ) -> None:
        emit = tile.a.emit
        panel = emit.cpu.panel
        self._arithmetic = arithmetic
        self._line = line_bytes(arithmetic, emit.cpu)
        self._rows = [row.pointer for row in rows]
        self._columns = [
            tile.panel.pointer + tile.panel_stride * (v // panel) + v % panel * self._line // panel
            for v in range(vectors)
        ]
        self._totals = [[Variable(emit.vec(0)) for _ in range(vectors)] for _ in rows]

    def add_line(self, k: Word) -> None:
        operands = [(row + k * 4).splat() for row in self._rows]
        for v, column in enumerate(self._columns):
            weights = self._arithmetic.weights(column + k * self._line)
            for operand, totals in zip(operands, self._totals, strict=True):
                totals[v].set(self._arithmetic.accumulate(totals[v].get(), operand, weights))

    def add_lines(self, first: Word | int, last: Word) -> None:
        for k in last.emit.range(first, last):
            self.add_line(k)

    def of_row(self, row: int = 0) -> list[Vec]:
        return [total.get() for total in self._totals[row]]


def _vector(address: Word, index: int) -> Pointer:
    return address.pointer + index * address.emit.vector_bytes


def _store_pieces(out: Word, below: _Sums, own: _Sums, above: _Sums) -> None:
    pieces = zip(below.of_row(), own.of_row(), above.of_row(), strict=True)
    for v, (low, middle, high) in enumerate(pieces):
        _vector(out, v).store((low + 0 + high) + middle)


def emit_whole(arithmetic: Arithmetic, emit: Emitter, tile: RowTile[Word], width: Word) -> None:
    """One sum over all the lines, for `width` vectors."""
    for vectors in emit.cases(width, range(1, widest(emit.cpu) + 1)):
        sums = _Sums(arithmetic, tile, vectors, [tile.a])
        sums.add_lines(0, tile.lines)
        for v, total in enumerate(sums.of_row()):
            _vector(tile.out, v).store(total + 0)


def emit_thirds(
    arithmetic: Arithmetic, emit: Emitter, tile: RowTile[Word], width: Word, third: Word
) -> None:
    """Three sums side by side, for at most a panel. The last takes the lines that are left over."""
    for vectors in emit.cases(width, range(1, emit.cpu.panel + 1)):
        below, own, above = (_Sums(arithmetic, tile, vectors, [tile.a]) for _ in range(3))
        for k in emit.range(0, third):
            below.add_line(k)
            own.add_line(k + third)
            above.add_line(k + third * 2)
        above.add_lines(third * 3, tile.lines)
        _store_pieces(tile.out, below, own, above)


def emit_unpaired(
    arithmetic: Arithmetic, emit: Emitter, tile: RowTile[Word], own_lines: tuple[Word, Word]
) -> None:
    """All three pieces of one panel's sums, in one pass through its memory."""
    low, high = own_lines
    below, own, above = (_Sums(arithmetic, tile, emit.cpu.panel, [tile.a]) for _ in range(3))
    below.add_lines(0, low)
    own.add_lines(low, high)
    above.add_lines(high, tile.lines)
    _store_pieces(tile.out, below, own, above)


def emit_early(
    arithmetic: Arithmetic, emit: Emitter, tile: RowTile[Word], lines: tuple[Word, Word]
) -> None:
    """One panel's piece from these lines, which no earlier step has summed."""
    sums = _Sums(arithmetic, tile, emit.cpu.panel, [tile.a])
    sums.add_lines(*lines)
    for v, total in enumerate(sums.of_row()):
        _vector(tile.out, v).store(total + 0)


def emit_paired(
    arithmetic: Arithmetic,
    emit: Emitter,
    tile: RowTile[Word],
    next_a: Word,
    early: Word,
    own_lines: tuple[Word, Word],
    descending: Word,
) -> None:
    """Complete one panel's sums from their `early` piece, and put the next step's in its place.

    The lines are read in their order in memory. Going down, that puts the band's own lines first,
    and they do not wait for the gates of the band before.
    """
    low, high = own_lines
    own = _Sums(arithmetic, tile, emit.cpu.panel, [tile.a])
    updated = _Sums(arithmetic, tile, emit.cpu.panel, [tile.a, next_a])
    for goes_down in emit.cases(descending, (0, 1)):
        if goes_down:
            own.add_lines(low, high)
            updated.add_lines(high, tile.lines)
        else:
            updated.add_lines(0, low)
            own.add_lines(low, high)
    pieces = zip(updated.of_row(0), updated.of_row(1), own.of_row(), strict=True)
    for v, (this_step, next_step, square) in enumerate(pieces):
        _vector(tile.out, v).store((this_step + _vector(early, v).load()) + square)
        _vector(early, v).store(next_step + 0)
