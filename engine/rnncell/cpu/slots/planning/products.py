"""Lays out products: the shapes of their tiles, their packed weights and their rows' tables."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import CPU, LANES, VECTOR_BYTES
from rnncell.cpu.runtime.alignment import ceil_div
from rnncell.cpu.slots.building.nodes import ZERO, SlotPairProduct, SlotProduct
from rnncell.cpu.slots.building.tensor import Slots
from rnncell.cpu.slots.kernels.instructions import GatherVectors, MultiplyTiles
from rnncell.cpu.slots.kernels.tiles import TileKind, TileShape, tile_shapes
from rnncell.cpu.slots.planning.arena import Places
from rnncell.cpu.slots.planning.forms import Indices, NarrowForm, ProgramForm

_MOST_PATTERNS = 64  # with more patterns of zeros than this, the zeros are multiplied
_FEW_ZEROS = 0.25  # a few rows had better share one pass over the weights than skip this share
_LATENCY = 4  # of a multiply-add, in cycles; two can start in each cycle, as can two loads


class _RowSet(NamedTuple):
    """Rows that have their known zeros in the same places."""

    rows: Indices
    depth: Indices  # where they are not zero


class _Strips(NamedTuple):
    """The right side of a product, as tiles read it."""

    kind: TileKind
    width: int  # the columns of a tile
    number: int
    strip_bytes: int
    start: int
    in_arena: bool


def lay_out_product(form: ProgramForm, node: SlotProduct) -> None:
    narrow = isinstance(form, NarrowForm)
    kind: TileKind = "narrow" if narrow else "wide"
    per_column = LANES if narrow else 1
    row_sets = _row_sets(node.a)
    width = _best_width(kind, row_sets, ceil_div(len(node.bias), per_column))
    lines = _in_strips(node.bias, node.weights, width * per_column, fill=0)
    start = form.assembler.weights_at(lines)
    strips = _Strips(kind, width, len(lines), lines[0].nbytes, start, False)
    _add_tiles(form, node.a, node.out, row_sets, strips)


def lay_out_pair(form: ProgramForm, node: SlotPairProduct) -> None:
    """The right side is first copied into strips, as known weights are packed."""
    narrow = isinstance(form, NarrowForm)
    kind: TileKind = "narrow" if narrow else "paired"
    per_column = LANES if narrow else 1
    depth, columns = node.b.shape
    row_sets = [_RowSet(np.arange(len(node.a)), np.arange(depth))]
    width = _best_width(kind, row_sets, ceil_div(columns, per_column))
    lines = _in_strips(np.full(columns, ZERO, np.int32), node.b, width * per_column, fill=ZERO)

    chunks = lines.reshape(-1, per_column)
    everywhere = np.ones(node.b.shape, bool)
    is_used = _in_strips(everywhere[0], everywhere, lines.shape[-1], fill=0).reshape(chunks.shape)
    sources = form.chunk_places(np.where(is_used, chunks, chunks[:, :1]), is_used).ravel()
    start = form.arena.take(len(sources))
    form.assembler.add("copy_vectors", GatherVectors(len(sources), start, sources), len(sources))
    strip_bytes = (1 + depth) * width * VECTOR_BYTES
    strips = _Strips(kind, width, len(lines), strip_bytes, start, True)
    _add_tiles(form, node.a, node.out, row_sets, strips)


def _in_strips(bias: NDArray[Any], matrix: NDArray[Any], width: int, fill: int) -> NDArray[Any]:
    """(strips, 1 + depth, width)"""
    depth, columns = matrix.shape
    lines = np.full((1 + depth, ceil_div(columns, width) * width), fill, matrix.dtype)
    lines[0, :columns] = bias
    lines[1:, :columns] = matrix
    return lines.reshape(1 + depth, -1, width).swapaxes(0, 1)


def _row_sets(a: Slots) -> list[_RowSet]:
    """The same in both forms: a zero that is multiplied can change the sign of a zero sum."""
    whole = [_RowSet(np.arange(len(a)), np.arange(a.shape[1]))]
    is_zero = a == ZERO
    has_few_rows = len(a) <= CPU.tile_rows
    if not is_zero.any() or (has_few_rows and is_zero.mean() <= _FEW_ZEROS):
        return whole
    by_pattern = defaultdict(list)
    for row, pattern in enumerate(is_zero):
        by_pattern[pattern.tobytes()].append(row)
    if len(by_pattern) > _MOST_PATTERNS:
        return whole
    return [
        _RowSet(np.array(rows), np.flatnonzero(~is_zero[rows[0]])) for rows in by_pattern.values()
    ]


@functools.cache
def _tallest(kind: TileKind) -> dict[int, int]:
    """The most rows in a tile of each width."""
    return {shape.columns: shape.rows for shape in sorted(tile_shapes(CPU)) if shape.kind == kind}


def _blocks(rows: int, tallest: int) -> Iterator[tuple[int, int]]:
    """Heights that differ by one at most, and how many blocks have each."""
    blocks = ceil_div(rows, tallest)
    height, taller = divmod(rows, blocks)
    if taller:
        yield height + 1, taller
    yield height, blocks - taller


def _tile_cycles(height: int, width: int, depth: int) -> float:
    step = max(height * width / 2, (height + width + 2) / 2, _LATENCY)
    return depth * step + height * width + 2 * _LATENCY


def _best_width(kind: TileKind, row_sets: list[_RowSet], columns: int) -> int:
    sizes = tuple((len(rows), len(depth)) for rows, depth in row_sets)
    return _best_width_for(kind, sizes, columns)


@functools.lru_cache(256)
def _best_width_for(kind: TileKind, sizes: tuple[tuple[int, int], ...], columns: int) -> int:
    def cycles(width: int) -> float:
        return ceil_div(columns, width) * sum(
            blocks * _tile_cycles(height, width, depth)
            for rows, depth in sizes
            for height, blocks in _blocks(rows, _tallest(kind)[width])
        )

    return min(_tallest(kind), key=cycles)


def _add_tiles(
    form: ProgramForm, a: Slots, out: Slots, row_sets: list[_RowSet], strips: _Strips
) -> None:
    row_vectors = strips.number * strips.width
    row_bytes = row_vectors * VECTOR_BYTES
    places = form.arena.places(a)
    start = form.arena.take(len(a) * row_vectors, out)
    order = np.concatenate([row_set.rows for row_set in row_sets])
    row_starts = start + np.arange(len(a)) * row_bytes
    form.arena.assign(out[order], row_starts[:, None] + np.arange(out.shape[1]) * form.slot_bytes)

    for rows, depth in row_sets:
        for height, blocks in _blocks(len(rows), _tallest(strips.kind)[strips.width]):
            count = height * blocks
            elements = places[rows[:count]][:, depth]
            distances = elements - elements[0]
            firsts = _segment_starts(distances, depth)
            fields = MultiplyTiles(
                blocks=blocks,
                strips=strips.number,
                segments=len(firsts),
                weights=strips.start,
                weights_in_arena=int(strips.in_arena),
                strip_bytes=strips.strip_bytes,
                out=start,
                bounds=np.append(firsts, len(depth)),
                skipped=1 + depth[firsts] - firsts,
                steps=elements[0],
                bases=distances[:, firsts].reshape(blocks, height, len(firsts)).swapaxes(1, 2),
            )
            cycles = _tile_cycles(height, strips.width, len(depth)) + len(firsts) * height / 2
            shape = TileShape(strips.kind, height, strips.width)
            form.assembler.add(shape.name, fields, blocks * strips.number * cycles)
            rows = rows[count:]
            start += count * row_bytes


def _segment_starts(distances: Places, depth: Indices) -> Indices:
    """The first step, and each at which the rows' distances change or a line is skipped."""
    begins = np.ones(len(depth), bool)
    begins[1:] = (distances[:, 1:] != distances[:, :-1]).any(axis=0) | (np.diff(depth) != 1)
    return np.flatnonzero(begins)
