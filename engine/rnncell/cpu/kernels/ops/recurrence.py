"""The time loop of both passes."""

from rnncell.cpu.emit.intrinsics import call, struct_at
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.ops.bands import looks_ahead, multiply_paired, multiply_whole
from rnncell.cpu.kernels.ops.phase import LATER, Phase, blocks_of, operand
from rnncell.cpu.runtime.call_state import Chain, row_address, shares_of
from rnncell.cpu.runtime.pool import share

# What `run_steps` takes is one word: a step, and in the low bits a band.
_BAND_BITS = 8
_EVERY_BAND = (1 << _BAND_BITS) - 1
_EVERY_STEP = -2


class Recurrence(Struct):
    chain: Chain
    task: int
    phases: list[int]  # ends with 0


@Kernel
def run_steps(phase: Phase, index: int, part: int, parts: int) -> None:
    """One band, one step or every step of a phase: a small one takes less time than a call."""
    chain, timing, size = phase.chain, phase.timing, phase.band_blocks
    step, lowest = index >> _BAND_BITS, index & _EVERY_BAND
    pairs, highest = phase.pairs, lowest
    if lowest != _EVERY_BAND:
        count = min(size, phase.blocks - lowest * size)
        first, last = blocks_of(phase, lowest * size, count, part, parts)
    elif parts == 1:
        first, last, lowest, highest = 0, phase.blocks, 0, phase.bands - 1
    else:
        first, last = blocks_of(phase, 0, phase.blocks, part, parts)
        pairs, lowest, highest = False, first // size, (last - 1) // size
    origin, stride = row_address(phase.source, chain, 0), phase.source.stride
    starts, first_step, first_row = chain.starts, chain.first_step, chain.first_row
    stop, direction = step + 1, 1
    if step == _EVERY_STEP:
        step, stop, direction = (chain.steps - 1, -2, -1) if chain.backward else (0, chain.steps, 1)

    while step != stop and first < last:
        row, before = starts[step + 1], starts[max(step, 0)]
        rows = starts[step + 2] - row if step >= 0 else 0
        source_row = starts[step + 1 + timing]
        source = origin + source_row * stride
        # Turning round at each step also begins it with the weights that are still in the cache.
        turned = (first_step + step) & 1
        ahead = pairs and looks_ahead(starts, step)
        begun = pairs and step > 0 and looks_ahead(starts, step - 1)
        if ahead or begun:
            for number in range(lowest, highest + 1):
                band = lowest + highest - number if turned else number
                low, high = max(band * size, first), min((band + 1) * size, last)
                a = operand(phase, source, 2 * rows if ahead else rows, part)
                multiply_paired(phase, a, rows, band, (low, high), turned, begun, ahead)
                call(phase.pointwise, phase.operands, first_row, row, before, rows, low, high)
        else:
            source_rows = starts[step + 3] - source_row if timing == LATER else rows
            a = operand(phase, source, source_rows, part)
            for number in range(lowest, highest + 1):
                band = lowest + highest - number if turned else number
                low, high = max(band * size, first), min((band + 1) * size, last)
                multiply_whole(phase, a, source_rows, band, (low, high), turned)
            call(phase.pointwise, phase.operands, first_row, row, before, rows, first, last)
        step += direction


@Kernel
def run_recurrence(op: Recurrence, _: int, part: int, parts: int) -> None:
    """Going backward, a step's first phase takes the product of the step after it.

    So one more product is due at the end, as step -1: it is the gradient of the state before
    the run.
    """
    chain, phases, opening = op.chain, op.phases, struct_at(Phase, op.phases[0])
    team, threads, starts = chain.lane.call.team, chain.threads, chain.starts
    if not phases[1] and shares_of(chain, starts[2] - starts[1], opening.work) == 1:
        call(op.task, phases[0], _EVERY_STEP << _BAND_BITS | _EVERY_BAND, 0, 1)
        return
    for index in range(chain.steps + chain.backward):
        step = chain.steps - 1 - index if chain.backward else index
        rows = starts[step + 2] - starts[step + 1]
        if opening.band_work and shares_of(chain, rows, opening.band_work) == threads:
            for number in range(opening.bands):
                band = opening.bands - 1 - number if (chain.first_step + step) & 1 else number
                share(team, threads, op.task, phases[0], step << _BAND_BITS | band, threads)
            continue
        number = 0
        while phases[number] and (step >= 0 or number == 0):
            shares = shares_of(chain, rows, struct_at(Phase, phases[number]).work)
            share(team, threads, op.task, phases[number], step << _BAND_BITS | _EVERY_BAND, shares)
            number += 1
