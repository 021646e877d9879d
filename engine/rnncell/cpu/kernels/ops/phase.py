"""A product with packed weights, and how threads divide it."""

from dataclasses import field

from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.product.gemm import DEPTH_BLOCK
from rnncell.cpu.runtime.call_state import Chain, Rows, portion, row_address
from rnncell.cpu.targets import PANEL, VECTOR_BYTES

# The step whose rows a phase multiplies, counted from its own.
EARLIER, SAME, LATER = -1, 0, 1

Range = tuple[int, int]
Strided = tuple[int, int]  # an address, and the bytes from row to row


class Phase(Struct):
    """out = start + source @ weights, and then a pointwise kernel over the same columns.

    Columns come in blocks: the `gates` vectors that belong to one vector of units. Threads divide
    the blocks, in bundles that begin on a panel, and so each keeps the same weights at every step.
    """

    chain: Chain
    timing: int = SAME
    source: Rows
    start: int  # one row, for all
    out: Rows
    fan: int = 1  # rows of the product in each row of the run
    by_rows: bool = False  # threads divide the rows instead
    work: int  # of one row

    product: int
    weights: int
    panel_bytes: int
    lines: int
    depth_block: int = DEPTH_BLOCK
    blocks: int
    gates: int
    bundle_shift: int  # a bundle has 2 ** this many blocks

    # See `bands.py`.
    bands: int = 1
    band_blocks: int
    band_lines: int = 0
    first_line: int = 0  # of the first band
    pairs: bool = False  # steps may share a reading of the weights
    band_work: int = 0  # of one row, or 0 if threads cannot divide a band

    convert: int  # 0 where the product takes float32 rows
    depth: int
    converted: Rows  # each thread's own; `advance` leads from one to the next

    pointwise: int = 0
    operands: list[int] = field(default_factory=list)


@inlined
def blocks_of(phase: Phase, first: int, count: int, part: int, parts: int) -> Range:
    """A thread's part of `count` blocks."""
    shift = phase.bundle_shift
    low, high = portion(((count - 1) >> shift) + 1, part, parts)
    return first + (low << shift), first + min(high << shift, count)


@inlined
def operand(phase: Phase, source: int, rows: int, part: int) -> Strided:
    """These rows of the source, in the product's number type."""
    if not phase.convert:
        return source, phase.source.stride
    converted = phase.converted
    target = converted.address + part * converted.advance
    call(phase.convert, source, phase.source.stride, target, converted.stride, rows, phase.depth)
    return target, converted.stride


@inlined
def multiply(
    phase: Phase,
    a: Strided,
    rows: int,
    blocks: Range,
    lines: Range,
    band: int,
    start: Strided,
    out: int,
    turned: int,
) -> None:
    vector, vectors = blocks[0] * phase.gates, (blocks[1] - blocks[0]) * phase.gates
    panels, column = phase.weights + vector // PANEL * phase.panel_bytes, vector * VECTOR_BYTES
    call(
        phase.product, a[0], a[1], 4, rows, panels, phase.panel_bytes, vectors,
        lines[0], lines[1], band, phase.depth_block,
        start[0] + column, start[1], out + column, phase.out.stride, turned,
    )  # fmt: skip


@Kernel
def run_product(phase: Phase, _: int, part: int, parts: int) -> None:
    """A phase over all the rows of a run, without a pointwise kernel."""
    chain = phase.chain
    row, end, blocks = 0, chain.rows * phase.fan, (0, phase.blocks)
    if phase.by_rows:
        row, end = portion(end, part, parts)
    else:
        blocks = blocks_of(phase, 0, phase.blocks, part, parts)
    if blocks[0] < blocks[1]:
        a = operand(phase, row_address(phase.source, chain, row), end - row, part)
        out = row_address(phase.out, chain, row)
        multiply(phase, a, end - row, blocks, (0, phase.lines), 0, (phase.start, 0), out, 0)
