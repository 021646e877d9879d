"""The register tile: the innermost loop of the product, generated for each shape and type."""

import functools
from typing import NamedTuple

from rnncell.cpu.emit import functions
from rnncell.cpu.emit.vector import Emitter, Variable, Word
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.kernels.product.panels import head_bytes, line_bytes
from rnncell.cpu.targets import CACHE_LINE

WIDE = 8  # vectors in a one-row tile: it takes that many independent sums to hide FMA latency


# `W` is int in the loops that call a tile, and Word while it is generated.
class Tile[W: (int, Word)](NamedTuple):
    """out[r, :] = start[r, :] + sum(a[r, k] * panel[k, :] for first <= k < last)

    The sum runs in the order of k whatever the tile's shape, so a row's bits do not depend on
    its neighbours. Strides and steps count bytes.
    """

    a: W
    a_stride: W  # from r to r + 1
    a_step: W  # from k to k + 1
    panel: W
    panel_stride: W  # to the next panel, for a tile that is wider than one
    first: W
    last: W
    # If not 0, two more sums are added, one after the other: over the lines below
    # `first - band_lines`, and over the lines from there to `first`.
    band_lines: W
    start: W  # may be `out`, or one row with a stride of zero
    start_stride: W
    out: W
    out_stride: W
    prefetch: W  # at line k, the tile asks for `prefetch + k * prefetch_step`
    prefetch_step: W


def emit_tile(
    emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int, tile: Tile[Word]
) -> None:
    with emit.when(tile.start_stride):  # running sums, which are seldom in the cache
        for row in range(rows):
            for offset in range(0, vectors * emit.vector_bytes, CACHE_LINE):
                (tile.start.pointer + tile.start_stride * row + offset).prefetch()

    if arithmetic.scaled:  # it has no bands
        _emit_sum(emit, arithmetic, rows, vectors, tile)
        return
    band_begins = tile.first - tile.band_lines
    for index in emit.range(0, tile.band_lines.choose(1, 3)):
        piece = tile._replace(
            first=index.choose(tile.first, 0, band_begins),
            last=index.choose(tile.last, band_begins, tile.first),
            start=index.choose(tile.start, tile.out),
            start_stride=index.choose(tile.start_stride, tile.out_stride),
        )
        _emit_sum(emit, arithmetic, rows, vectors, piece)


def _emit_sum(
    emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int, tile: Tile[Word]
) -> None:
    cpu = emit.cpu
    head = head_bytes(arithmetic, cpu)
    line = line_bytes(arithmetic, cpu)
    a = [tile.a.pointer + tile.a_stride * row for row in range(rows)]
    # For each vector of the tile: its panel, and its place in that.
    panels = [tile.panel.pointer + tile.panel_stride * (v // cpu.panel) for v in range(vectors)]
    places = [v % cpu.panel for v in range(vectors)]
    totals = [[Variable(emit.vec(0)) for _ in range(vectors)] for _ in range(rows)]

    for k in emit.range(tile.first, tile.last):
        weights = [
            arithmetic.weights(panel + k * line + (head + place * line // cpu.panel))
            for panel, place in zip(panels, places, strict=True)
        ]
        if rows >= cpu.tile_rows - 1:  # shorter tiles need all the bandwidth that there is
            ahead = tile.prefetch.pointer + k * tile.prefetch_step
            for offset in range(0, line // 2, CACHE_LINE):
                (ahead + offset).prefetch()
        for row in range(rows):
            operand = (a[row] + k * tile.a_step).splat()
            for total, weight in zip(totals[row], weights, strict=True):
                total.set(arithmetic.accumulate(total.get(), operand, weight))

    opening = emit.real(tile.first.equals(0))
    for row in range(rows):
        start = tile.start.pointer + tile.start_stride * row
        out = tile.out.pointer + tile.out_stride * row
        results = [
            arithmetic.finish(
                total=totals[row][v].get(),
                start=(start + v * emit.vector_bytes).load(),
                row=a[row],
                head=panels[v] + places[v] * emit.vector_bytes,
                opening=opening,
            )
            for v in range(vectors)
        ]
        for v, result in enumerate(results):
            (out + v * emit.vector_bytes).store(result)


def tile_function(
    emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int
) -> functions.Function:
    """A function of its own, so that the tile has all the registers to itself."""

    def body(inner: Emitter, *words: Word) -> None:
        emit_tile(inner, arithmetic, rows, vectors, Tile(*words))

    name = f"tile_{arithmetic.name}_{rows}x{vectors}_{emit.cpu.name}"
    return functions.define(emit, name, len(Tile._fields), body)


def _every_tile(emit: Emitter, arithmetic: Arithmetic) -> list[functions.Function]:
    """`WIDE` shapes of one row, and then a panel's worth for each further number of rows."""
    shapes = [(1, vectors) for vectors in range(1, WIDE + 1)]
    for rows in range(2, emit.cpu.tile_rows + 1):
        shapes += [(rows, vectors) for vectors in range(1, emit.cpu.panel + 1)]
    return [tile_function(emit, arithmetic, *shape) for shape in shapes]


def emit_any_tile(
    arithmetic: Arithmetic, emit: Emitter, rows: Word, vectors: Word, tile: Tile[Word]
) -> None:
    """Call the tile of a shape that is known only at run time."""
    first_with_these_rows = (rows - 1).choose(0, (rows - 2) * emit.cpu.panel + WIDE)
    functions.call_from_table(
        f"tiles_{arithmetic.name}",
        functools.partial(_every_tile, emit, arithmetic),
        first_with_these_rows + vectors - 1,
        tile,
    )
