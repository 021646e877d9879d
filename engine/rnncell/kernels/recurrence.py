"""Products with packed weights, and the time loop that both passes make of them."""

from rnncell.kernels.cpu import PANEL, VECTOR_BYTES
from rnncell.kernels.intrinsics import call, struct_at
from rnncell.kernels.jit import Kernel
from rnncell.kernels.state import Chain, Rows, portion, row_address, shares_of
from rnncell.kernels.structs import Struct
from rnncell.kernels.team import share

# The step whose rows a phase multiplies, counted from its own; or all of the run's at once.
EARLIER, SAME, LATER, WHOLE_RUN = -1, 0, 1, 2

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
def run_phase(phase: Phase, step: int, part: int, parts: int) -> None:
    chain = phase.chain
    starts = chain.starts
    if phase.timing == WHOLE_RUN:
        row, rows = 0, chain.rows * phase.fan
        if phase.by_rows:
            row, last = portion(rows, part, parts)
            rows = last - row
        source_row = out_row = before = row
        product_rows, turned = rows, 0
    else:
        row, before = starts[step + 1], starts[max(step, 0)]
        rows = product_rows = starts[step + 2] - row
        source_row, out_row = starts[step + 1 + phase.timing], 0
        if phase.timing == LATER:
            product_rows = starts[step + 3] - source_row
            if step < 0:
                rows = 0
        # Turn round at each step, to begin with the weights that are still in the cache.
        turned = (chain.first_step + step) & 1

    first, last = 0, phase.blocks
    shift = phase.bundle_shift
    if parts > 1 and not phase.by_rows:
        first, last = portion(((last - 1) >> shift) + 1, part, parts)
        first, last = first << shift, min(last << shift, phase.blocks)
        if first >= last:
            return

    a, a_stride = row_address(phase.source, chain, source_row), phase.source.stride
    if phase.convert:
        converted = phase.converted
        target = converted.address + part * converted.advance
        call(phase.convert, a, a_stride, target, converted.stride, product_rows, phase.depth)
        a, a_stride = target, converted.stride

    gates, out = phase.gates, row_address(phase.out, chain, out_row)
    size, groups = last - first, 1
    if phase.pointwise and rows * gates * size > _GROUP_VECTORS:
        while (rows * gates) << (shift + 1) <= _GROUP_VECTORS:
            shift += 1
        size, groups = 1 << shift, ((size - 1) >> shift) + 1
    for index in range(groups):
        block = first + (groups - 1 - index if turned else index) * size
        end = min(block + size, last)
        vector = block * gates
        if product_rows:
            call(
                phase.product,
                a,
                a_stride,
                4,
                product_rows,
                phase.weights + vector // PANEL * phase.panel_bytes,
                phase.lines,
                (end - block) * gates,
                phase.start + vector * VECTOR_BYTES,
                0,
                out + vector * VECTOR_BYTES,
                phase.out.stride,
                turned,
            )
        if phase.pointwise:
            call(phase.pointwise, phase.operands, chain.first_row, row, before, rows, block, end)


@Kernel
def run_recurrence(op: Recurrence, _: int, part: int, parts: int) -> None:
    """Going backward, a step's first phase takes the product of the step after it.

    So one more product is due at the end, as step -1: it is the gradient of the state before
    the run.
    """
    chain, phases = op.chain, op.phases
    team, threads, starts = chain.lane.call.team, chain.threads, chain.starts
    for index in range(chain.steps + chain.backward):
        step = chain.steps - 1 - index if chain.backward else index
        rows = starts[step + 2] - starts[step + 1]
        number = 0
        while phases[number] and (step >= 0 or number == 0):
            shares = shares_of(rows, struct_at(Phase, phases[number]).work, threads)
            share(team, threads, op.task, phases[number], step, shares)
            number += 1
