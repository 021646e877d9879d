"""A product with packed weights, and how threads divide it."""

from typing import Any, NamedTuple

from rnncell.cpu.emit.host import PANEL, VECTOR_BYTES
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.product.arithmetic import DEPTH_TILE
from rnncell.cpu.kernels.product.gemm import Conversion, Gemm
from rnncell.cpu.runtime.call_state import Rows, TimeLoop, portion, row_address

# The step whose rows a phase multiplies, counted from its own.
EARLIER, SAME, LATER = -1, 0, 1

Range = tuple[int, int]  # the first, and one past the last
Strided = tuple[int, int]  # an address, and the bytes from row to row


class Phase(Struct):
    """out = start + source @ weights, and then a pointwise kernel over the same columns.

    Threads divide the strips, in bundles that begin on a panel, and so each keeps the same weights
    at every step.
    """

    loop: TimeLoop
    timing: int = SAME
    source: Rows
    start: int  # one row, for all
    out: Rows
    windows: int = 1  # rows of the product in each row of the time tile
    by_rows: bool = False  # threads divide the rows instead
    work: int  # of one row

    product: int
    weights: int
    panel_bytes: int
    lines: int
    depth_tile: int = DEPTH_TILE
    strips: int
    gates: int
    bundle_shift: int  # a bundle has 2 ** this many strips

    # See `bands.py`.
    bands: int = 1
    band_strips: int
    band_lines: int = 0
    first_line: int = 0  # of the first band
    pairs: bool = False  # steps may share a reading of the weights
    band_work: int = 0  # of one row, or 0 if threads cannot divide a band

    convert: int  # 0 where the product takes float32 rows
    depth: int
    converted: Rows  # each thread's own; `advance` leads from one to the next

    run_steps: int = 0  # `recurrence.run_steps`, or a kernel of `lone_row.py`
    pointwise: int = 0
    table: Any = 0  # see `Patch`


class PhasePart(NamedTuple):
    """The columns of a phase that one thread computes. Both ranges leave out their last."""

    first_strip: int
    last_strip: int
    first_band: int  # the bands that those strips lie in
    last_band: int
    pairs: int  # if not 0, steps may share a reading of the weights
    part: int


@inlined
def is_descending(loop: TimeLoop, step: int) -> int:
    """Every other step takes the columns downward, so it begins with weights that are cached."""
    return (loop.first_step + step) & 1


@inlined
def nth(first: int, last: int, n: int, descending: int) -> int:
    """Of the numbers from `first` up to `last`, in a step's order."""
    return last - 1 - n if descending else first + n


@inlined
def strips_of(phase: Phase, first: int, count: int, part: int, parts: int) -> Range:
    """A thread's part of the `count` strips from `first` on."""
    shift = phase.bundle_shift
    bundles = ((count - 1) >> shift) + 1
    low, high = portion(bundles, part, parts)
    return first + (low << shift), first + min(high << shift, count)


@inlined
def operand(phase: Phase, source: int, rows: int, part: int) -> Strided:
    """These rows of the source, in the product's number type."""
    if not phase.convert:
        return source, phase.source.stride
    conversion = Conversion(
        source=source,
        source_stride=phase.source.stride,
        target=phase.converted.address + part * phase.converted.advance,
        target_stride=phase.converted.stride,
        rows=rows,
        width=phase.depth,
    )
    call(phase.convert, conversion)
    return conversion.target, conversion.target_stride


@inlined
def multiply(
    phase: Phase,
    a: Strided,
    rows: int,
    strips: Range,
    lines: Range,
    start: Strided,
    out: int,
    descending: int,
    band_lines: int,
) -> None:
    """out = start + a @ weights, over these strips and lines of the weights."""
    vector = strips[0] * phase.gates
    gemm = Gemm(
        a=a[0],
        a_stride=a[1],
        a_step=4,
        rows=rows,
        panels=phase.weights + vector // PANEL * phase.panel_bytes,
        panel_stride=phase.panel_bytes,
        vectors=(strips[1] - strips[0]) * phase.gates,
        first=lines[0],
        last=lines[1],
        band_lines=band_lines,
        depth_tile=phase.depth_tile,
        start=start[0] + vector * VECTOR_BYTES,
        start_stride=start[1],
        out=out + vector * VECTOR_BYTES,
        out_stride=phase.out.stride,
        descending=descending,
    )
    call(phase.product, gemm)


@Kernel
def run_product(phase: Phase, _: int, part: int, parts: int) -> None:
    """A phase over all the rows of a time tile, without a pointwise kernel."""
    loop = phase.loop
    first, last = 0, loop.rows * phase.windows
    strips = (0, phase.strips)
    if phase.by_rows:
        first, last = portion(last, part, parts)
    else:
        strips = strips_of(phase, 0, phase.strips, part, parts)
    if strips[0] < strips[1]:
        rows = last - first
        a = operand(phase, row_address(phase.source, loop, first), rows, part)
        out = row_address(phase.out, loop, first)
        multiply(phase, a, rows, strips, (0, phase.lines), (phase.start, 0), out, 0, 0)
