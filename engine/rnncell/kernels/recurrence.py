"""Products with packed weights, and the time loop that both passes make of them."""

from rnncell.kernels.cpu import PANEL, VECTOR_BYTES
from rnncell.kernels.intrinsics import call, struct_at
from rnncell.kernels.jit import Kernel
from rnncell.kernels.state import Chain, Rows, portion, row_address, shares_of
from rnncell.kernels.structs import Struct
from rnncell.kernels.team import share

# The step whose rows a phase multiplies, counted from its own; or all of the run's at once.
EARLIER, SAME, LATER, WHOLE_RUN = -1, 0, 1, 2

EVERY_STEP = -2
_GROUP_VECTORS = 256  # sums that are still in L1 when the pointwise kernel comes for them


class Phase(Struct):
    """out = start + source @ weights, and then a pointwise kernel over the same columns.

    Columns come in blocks: the `gates` vectors that belong to one vector of units. Threads divide
    the blocks, in bundles that begin on a panel, and so each keeps the same weights at every step.
    """

    chain: Chain
    timing: int
    source: Rows
    start: int  # one row, for all
    out: Rows
    fan: int  # rows of the product in each row of the run
    by_rows: bool  # threads divide the rows instead
    work: int  # of one row

    product: int
    weights: int
    panel_bytes: int
    lines: int
    blocks: int
    gates: int
    bundle_shift: int  # a bundle has 2 ** this many blocks

    convert: int  # 0 where the product takes float32 rows
    depth: int
    converted: Rows  # each thread's own; `advance` leads from one to the next

    pointwise: int  # or 0
    operands: list[int]


class Recurrence(Struct):
    chain: Chain
    task: int
    phases: list[int]  # ends with 0


@Kernel
def run_phase(phase: Phase, steps: int, part: int, parts: int) -> None:
    """`steps` is one step, or EVERY_STEP. A small step takes less time than reading the fields."""
    chain, timing, gates = phase.chain, phase.timing, phase.gates
    first, last, least_shift = 0, phase.blocks, phase.bundle_shift
    if parts > 1 and not phase.by_rows:
        first, last = portion(((last - 1) >> least_shift) + 1, part, parts)
        first, last = first << least_shift, min(last << least_shift, phase.blocks)
        if first >= last:
            return
    source, source_stride = row_address(phase.source, chain, 0), phase.source.stride
    out, out_stride = row_address(phase.out, chain, 0), phase.out.stride
    converted = phase.converted.address + part * phase.converted.advance
    product, convert, pointwise = phase.product, phase.convert, phase.pointwise
    starts, first_step, first_row = chain.starts, chain.first_step, chain.first_row

    step, stop, direction = steps, steps + 1, 1
    if steps == EVERY_STEP:
        step, stop, direction = (chain.steps - 1, -2, -1) if chain.backward else (0, chain.steps, 1)
    while step != stop:
        if timing == WHOLE_RUN:
            row, rows = 0, chain.rows * phase.fan
            if phase.by_rows:
                row, end = portion(rows, part, parts)
                rows = end - row
            source_row = out_row = before = row
            product_rows, turned = rows, 0
        else:
            row, before = starts[step + 1], starts[max(step, 0)]
            rows = product_rows = starts[step + 2] - row
            source_row, out_row = starts[step + 1 + timing], 0
            if timing == LATER:
                rows, product_rows = rows if step >= 0 else 0, starts[step + 3] - source_row
            # Turn round at each step, to begin with the weights that are still in the cache.
            turned = (first_step + step) & 1

        a, a_stride = source + source_row * source_stride, source_stride
        if convert:
            call(convert, a, a_stride, converted, phase.converted.stride, product_rows, phase.depth)
            a, a_stride = converted, phase.converted.stride

        block, size, left = first, last - first, 1
        if pointwise and rows * gates * size > _GROUP_VECTORS:
            shift = least_shift
            while (rows * gates) << (shift + 1) <= _GROUP_VECTORS:
                shift += 1
            size, left = 1 << shift, ((size - 1) >> shift) + 1
            block += (left - 1) * size * turned
        while left:
            end, vector = min(block + size, last), block * gates
            call(
                product,
                a,
                a_stride,
                4,
                product_rows,
                phase.weights + vector // PANEL * phase.panel_bytes,
                phase.lines,
                (end - block) * gates,
                phase.start + vector * VECTOR_BYTES,
                0,
                out + out_row * out_stride + vector * VECTOR_BYTES,
                out_stride,
                turned,
            )
            if pointwise:
                call(pointwise, phase.operands, first_row, row, before, rows, block, end)
            block, left = block - size if turned else block + size, left - 1
        step += direction


@Kernel
def run_recurrence(op: Recurrence, _: int, part: int, parts: int) -> None:
    """Going backward, a step's first phase takes the product of the step after it.

    So one more product is due at the end, as step -1: it is the gradient of the state before
    the run.
    """
    chain, phases = op.chain, op.phases
    team, threads, starts = chain.lane.call.team, chain.threads, chain.starts
    work = struct_at(Phase, phases[0]).work
    if not phases[1] and shares_of(starts[2] - starts[1], work, threads) == 1:
        call(op.task, phases[0], EVERY_STEP, 0, 1)
        return
    for index in range(chain.steps + chain.backward):
        step = chain.steps - 1 - index if chain.backward else index
        rows = starts[step + 2] - starts[step + 1]
        number = 0
        while phases[number] and (step >= 0 or number == 0):
            shares = shares_of(rows, struct_at(Phase, phases[number]).work, threads)
            share(team, threads, op.task, phases[number], step, shares)
            number += 1
