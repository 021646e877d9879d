"""The steps of a time tile, one after another, in both passes.

Going backward, a step's first phase takes the product of the step after it. So one more product is
due at the end, as step -1: it is the gradient of the state before the tile.
"""

from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct, address_of, count_of
from rnncell.cpu.kernels.ops.bands import begins_next, multiply_paired, multiply_whole
from rnncell.cpu.kernels.ops.phase import (
    LATER,
    Phase,
    PhasePart,
    Range,
    is_descending,
    nth,
    operand,
    strips_of,
)
from rnncell.cpu.kernels.pointwise.operands import Patch
from rnncell.cpu.runtime.call_state import TimeLoop, parts_for, row_address, rows_in, start_of
from rnncell.cpu.runtime.pool import run_parts


class Recurrence(Struct):
    loop: TimeLoop
    phases: list[Phase]  # one or two
    # The kernels below.
    run_step_part: int
    run_band_part: int


@inlined
def _strips_in_band(phase: Phase, mine: PhasePart, band: int) -> Range:
    size = phase.band_strips
    return max(band * size, mine.first_strip), min((band + 1) * size, mine.last_strip)


@inlined
def _finish(phase: Phase, step: int, rows: int, strips: Range) -> None:
    """Apply the pointwise kernel to these strips of a step's sums."""
    loop = phase.loop
    patch = Patch(
        table=phase.table,
        first_row=loop.first_row,
        now=start_of(loop.starts, step),
        before=start_of(loop.starts, max(step - 1, -1)),
        rows=rows,
        first_strip=strips[0],
        last_strip=strips[1],
    )
    call(phase.pointwise, patch)


@Kernel
def run_steps(phase: Phase, mine: PhasePart, step: int, count: int) -> None:
    """`count` steps of a phase, from `step` on. A small step takes less time than a call."""
    loop = phase.loop
    starts = loop.starts
    origin = row_address(phase.source, loop, 0)
    bands = mine.last_band - mine.first_band
    for _ in range(count):
        rows = rows_in(starts, step) if step >= 0 else 0
        source = origin + start_of(starts, step + phase.timing) * phase.source.stride
        descending = is_descending(loop, step)
        begins = mine.pairs != 0 and begins_next(starts, step)
        was_begun = mine.pairs != 0 and step > 0 and begins_next(starts, step - 1)

        if begins or was_begun:  # each band needs the new h of those before it
            for n in range(bands):
                band = nth(mine.first_band, mine.last_band, n, descending)
                strips = _strips_in_band(phase, mine, band)
                a = operand(phase, source, 2 * rows if begins else rows, mine.part)
                multiply_paired(phase, a, rows, band, strips, descending, was_begun, begins)
                _finish(phase, step, rows, strips)
        else:
            source_rows = rows_in(starts, step + 1) if phase.timing == LATER else rows
            a = operand(phase, source, source_rows, mine.part)
            for n in range(bands):
                band = nth(mine.first_band, mine.last_band, n, descending)
                strips = _strips_in_band(phase, mine, band)
                multiply_whole(phase, a, source_rows, band, strips, descending)
            _finish(phase, step, rows, (mine.first_strip, mine.last_strip))
        step += -1 if loop.backward else 1


@inlined
def _whole(phase: Phase) -> PhasePart:
    return PhasePart(
        first_strip=0,
        last_strip=phase.strips,
        first_band=0,
        last_band=phase.bands,
        pairs=phase.pairs,
        part=0,
    )


@Kernel
def run_step_part(op: Recurrence, index: int, part: int, parts: int) -> None:
    """A thread's strips of one phase of a step. `index` is 2 * step + the phase's number.

    The threads do not meet between bands, so the step cannot be paired.
    """
    phase = op.phases[index % 2]
    first, last = strips_of(phase, 0, phase.strips, part, parts)
    if first < last:
        mine = PhasePart(
            first_strip=first,
            last_strip=last,
            first_band=first // phase.band_strips,
            last_band=(last - 1) // phase.band_strips + 1,
            pairs=0,
            part=part,
        )
        call(phase.run_steps, phase, mine, index // 2, 1)


@Kernel
def run_band_part(op: Recurrence, index: int, part: int, parts: int) -> None:
    """A thread's strips of one band of a step. `index` is bands * step + band."""
    phase = op.phases[0]
    step, band = divmod(index, phase.bands)
    begin = band * phase.band_strips
    first, last = strips_of(phase, begin, min(phase.band_strips, phase.strips - begin), part, parts)
    if first < last:
        mine = PhasePart(
            first_strip=first,
            last_strip=last,
            first_band=band,
            last_band=band + 1,
            pairs=phase.pairs,
            part=part,
        )
        call(phase.run_steps, phase, mine, step, 1)


@inlined
def _step_by_bands(op: Recurrence, bands: int, step: int) -> None:
    """All threads divide each band, and meet after it."""
    pool = op.loop.shard.call.pool
    threads = op.loop.threads
    for n in range(bands):
        band = nth(0, bands, n, is_descending(op.loop, step))
        run_parts(pool, threads, op.run_band_part, address_of(op), bands * step + band, threads)


@inlined
def _step_by_phases(op: Recurrence, step: int, rows: int) -> None:
    """As many threads as each phase is worth divide it, and meet after it."""
    loop = op.loop
    for number in range(count_of(op.phases) if step >= 0 else 1):
        phase = op.phases[number]
        parts = parts_for(loop, rows, phase.work)
        if parts == 1:
            call(phase.run_steps, phase, _whole(phase), step, 1)
        else:
            pool = loop.shard.call.pool
            index = 2 * step + number
            run_parts(pool, loop.threads, op.run_step_part, address_of(op), index, parts)


@Kernel
def run_recurrence(op: Recurrence, _: int, part: int, parts: int) -> None:
    loop = op.loop
    phase = op.phases[0]
    step = loop.steps - 1 if loop.backward else 0
    count = loop.steps + 1 if loop.backward else loop.steps

    most_rows = rows_in(loop.starts, 0)
    if count_of(op.phases) == 1 and parts_for(loop, most_rows, phase.work) == 1:
        call(phase.run_steps, phase, _whole(phase), step, count)
        return
    for _ in range(count):
        rows = rows_in(loop.starts, step)
        if phase.band_work and parts_for(loop, rows, phase.band_work) == loop.threads:
            _step_by_bands(op, phase.bands, step)
        else:
            _step_by_phases(op, step, rows)
        step += -1 if loop.backward else 1
