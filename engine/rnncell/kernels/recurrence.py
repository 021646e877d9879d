"""Products with packed weights, and the time loop that both passes make of them."""

from rnncell.kernels.cpu import PANEL, VECTOR_BYTES
from rnncell.kernels.intrinsics import call, struct_at
from rnncell.kernels.jit import Kernel, inlined
from rnncell.kernels.state import Chain, Rows, portion, row_address, shares_of
from rnncell.kernels.structs import Struct
from rnncell.kernels.team import share

# The step whose rows a phase multiplies, counted from its own.
EARLIER, SAME, LATER = -1, 0, 1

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


@inlined
def _blocks(phase: Phase, part: int, parts: int) -> tuple[int, int]:
    shift = phase.bundle_shift
    first, last = portion(((phase.blocks - 1) >> shift) + 1, part, parts)
    return first << shift, min(last << shift, phase.blocks)


@inlined
def _operand(phase: Phase, source: int, stride: int, rows: int, part: int) -> tuple[int, int]:
    """These rows in the product's number type, with their stride."""
    if not phase.convert:
        return source, stride
    converted = phase.converted
    target = converted.address + part * converted.advance
    call(phase.convert, source, stride, target, converted.stride, rows, phase.depth)
    return target, converted.stride


@inlined
def _multiply(
    phase: Phase, a: tuple[int, int], rows: int, first: int, last: int, out: int, turned: int
) -> None:
    vector, vectors = first * phase.gates, (last - first) * phase.gates
    panels, column = phase.weights + vector // PANEL * phase.panel_bytes, vector * VECTOR_BYTES
    call(
        phase.product, a[0], a[1], 4, rows, panels, phase.lines, vectors,
        phase.start + column, 0, out + column, phase.out.stride, turned,
    )  # fmt: skip


@Kernel
def run_product(phase: Phase, _: int, part: int, parts: int) -> None:
    """A phase over all the rows of a run, without a pointwise kernel."""
    chain = phase.chain
    row, end, first, last = 0, chain.rows * phase.fan, 0, phase.blocks
    if phase.by_rows:
        row, end = portion(end, part, parts)
    else:
        first, last = _blocks(phase, part, parts)
    if first < last:
        source = row_address(phase.source, chain, row)
        a = _operand(phase, source, phase.source.stride, end - row, part)
        _multiply(phase, a, end - row, first, last, row_address(phase.out, chain, row), 0)


@Kernel
def run_steps(phase: Phase, step: int, part: int, parts: int) -> None:
    """One step of a phase, or EVERY_STEP: a small one takes less time than a call does."""
    chain, timing, gates = phase.chain, phase.timing, phase.gates
    first, last = _blocks(phase, part, parts)
    source, stride = row_address(phase.source, chain, 0), phase.source.stride
    starts, first_step, first_row = chain.starts, chain.first_step, chain.first_row
    stop, direction = step + 1, 1
    if step == EVERY_STEP:
        step, stop, direction = (chain.steps - 1, -2, -1) if chain.backward else (0, chain.steps, 1)

    while step != stop and first < last:
        row, before = starts[step + 1], starts[max(step, 0)]
        source_row = starts[step + 1 + timing]
        rows = starts[step + 2] - row if step >= 0 else 0
        source_rows = starts[step + 3] - source_row if timing == LATER else rows
        a = _operand(phase, source + source_row * stride, stride, source_rows, part)

        # Turn round at each step, to begin with the weights that are still in the cache.
        turned = (first_step + step) & 1
        block, size, groups = first, last - first, 1
        if rows * gates * size > _GROUP_VECTORS:
            shift = phase.bundle_shift
            while (rows * gates) << (shift + 1) <= _GROUP_VECTORS:
                shift += 1
            size, groups = 1 << shift, ((size - 1) >> shift) + 1
            block += (groups - 1) * size * turned
        for _ in range(groups):
            end = min(block + size, last)
            _multiply(phase, a, source_rows, block, end, phase.out.address, turned)
            call(phase.pointwise, phase.operands, first_row, row, before, rows, block, end)
            block += -size if turned else size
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
    if not phases[1] and shares_of(chain, starts[2] - starts[1], work) == 1:
        call(op.task, phases[0], EVERY_STEP, 0, 1)
        return
    for index in range(chain.steps + chain.backward):
        step = chain.steps - 1 - index if chain.backward else index
        rows = starts[step + 2] - starts[step + 1]
        number = 0
        while phases[number] and (step >= 0 or number == 0):
            shares = shares_of(chain, rows, struct_at(Phase, phases[number]).work)
            share(team, threads, op.task, phases[number], step, shares)
            number += 1
