"""The steps of a batch of one row. Each kernel here stands in for `recurrence.run_steps`.

A lone row has no neighbours to fill the time that its gates take, and the general loop spends as
long on finding its way as on a small step. So these loops are bare, and they give a few strips
their gates as soon as those have their sums, to run beside the product of the next strips.
"""

import functools

from rnncell.cpu.emit.host import CPU, PANEL, VECTOR_BYTES
from rnncell.cpu.emit.intrinsics import Template, call, expand, template
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.kernels.ops.bands import own_lines
from rnncell.cpu.kernels.ops.phase import Phase, PhasePart, is_descending, nth
from rnncell.cpu.kernels.pointwise.operands import Patch
from rnncell.cpu.kernels.product import row_tiles
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.kernels.product.row_tiles import RowTile
from rnncell.cpu.kernels.product.tile import WIDE
from rnncell.cpu.runtime.call_state import row_address

_WIDEST = row_tiles.widest(CPU)


@inlined
def _tile(phase: Phase, step: int, panel: int, out: int) -> RowTile[int]:
    """From this panel on. `out` is a whole row."""
    return RowTile(
        a=row_address(phase.source, phase.loop, step - 1),
        panel=phase.weights + panel * phase.panel_bytes,
        panel_stride=phase.panel_bytes,
        lines=phase.lines,
        out=out + panel * PANEL * VECTOR_BYTES,
    )


@inlined
def _finish(phase: Phase, step: int, first_strip: int, last_strip: int) -> None:
    patch = Patch(phase.table, phase.loop.first_row, step, step - 1, 1, first_strip, last_strip)
    call(phase.pointwise, patch)


def _template(emit: Template, arithmetic: Arithmetic) -> str:
    return template(f"{emit.__name__}_{arithmetic.name}", functools.partial(emit, arithmetic))


@functools.cache
def _steps_in_thirds(arithmetic: Arithmetic) -> Kernel:
    """For weights of one panel, which threads never divide."""
    thirds = _template(row_tiles.emit_thirds, arithmetic)

    def run(phase: Phase, _: PhasePart, first_step: int, count: int) -> None:
        for step in range(first_step, first_step + count):
            tile = _tile(phase, step, 0, phase.out.address)
            expand(thirds, tile, phase.strips * phase.gates, phase.band_lines)
            _finish(phase, step, 0, phase.strips)

    return Kernel(run, f"steps_in_thirds_{arithmetic.name}")


@inlined
def _cut_into_tiles(phase: Phase, strips: int) -> tuple[int, int]:
    """The strips in a tile, and the number of tiles. The last takes whatever strips are left."""
    size = 1 << phase.bundle_shift
    while size * phase.gates < WIDE:
        size *= 2
    tiles = (strips + size - 1) // size
    vectors_in_last_two = (strips - (tiles - 2) * size) * phase.gates
    if tiles > 1 and vectors_in_last_two < _WIDEST:
        tiles -= 1  # a narrow tile takes as long as a wide one
    return size, tiles


@functools.cache
def _whole_steps(arithmetic: Arithmetic) -> Kernel:
    whole = _template(row_tiles.emit_whole, arithmetic)

    def run(phase: Phase, mine: PhasePart, first_step: int, count: int) -> None:
        size, tiles = _cut_into_tiles(phase, mine.last_strip - mine.first_strip)
        for step in range(first_step, first_step + count):
            descending = is_descending(phase.loop, step)
            for n in range(tiles):
                index = nth(0, tiles, n, descending)
                first = mine.first_strip + index * size
                last = mine.last_strip if index == tiles - 1 else first + size
                tile = _tile(phase, step, first * phase.gates // PANEL, phase.out.address)
                expand(whole, tile, (last - first) * phase.gates)
                _finish(phase, step, first, last)

    return Kernel(run, f"whole_steps_{arithmetic.name}")


@functools.cache
def _banded_steps(arithmetic: Arithmetic) -> Kernel:
    """See `bands.py`. The row of `phase.out` after the sums holds the piece that is done early."""
    unpaired = _template(row_tiles.emit_unpaired, arithmetic)
    early_piece = _template(row_tiles.emit_early, arithmetic)
    paired = _template(row_tiles.emit_paired, arithmetic)

    def run(phase: Phase, mine: PhasePart, first_step: int, count: int) -> None:
        sums = phase.out.address
        to_early = phase.out.stride
        shift = phase.bundle_shift
        first_bundle = mine.first_strip >> shift
        last_bundle = ((mine.last_strip - 1) >> shift) + 1
        for step in range(first_step, first_step + count):
            descending = is_descending(phase.loop, step)
            for n in range(last_bundle - first_bundle):
                first = nth(first_bundle, last_bundle, n, descending) << shift
                last = min(first + (1 << shift), mine.last_strip)
                own = own_lines(phase, first // phase.band_strips)
                last_panel = (last * phase.gates + PANEL - 1) // PANEL
                for panel in range(first * phase.gates // PANEL, last_panel):
                    tile = _tile(phase, step, panel, sums)
                    if not mine.pairs:
                        expand(unpaired, tile, own)
                        continue
                    if step == 0:  # no step of this time tile has begun it
                        waiting = (0, own[0]) if descending else (own[1], phase.lines)
                        expand(early_piece, _tile(phase, step, panel, sums + to_early), waiting)
                    next_a = tile.a + phase.source.stride
                    expand(paired, tile, next_a, tile.out + to_early, own, descending)
                _finish(phase, step, first, last)

    return Kernel(run, f"banded_steps_{arithmetic.name}")


def serves(arithmetic: Arithmetic) -> bool:
    """Whether the weights multiply h as it is, and their sums need no scale."""
    return arithmetic.convert is None and not arithmetic.scaled


def kernel_for(phase: Phase, arithmetic: Arithmetic) -> Kernel:
    """The one that sums in the phase's pieces. Its rows of sums need room for whole panels."""
    if phase.bands > 1:
        return _banded_steps(arithmetic)
    return _steps_in_thirds(arithmetic) if phase.band_lines else _whole_steps(arithmetic)
