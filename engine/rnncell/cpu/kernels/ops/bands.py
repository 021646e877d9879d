"""Reading R once for two steps.

With few rows, a step takes as long as reading R does. So the units are cut into bands, which get
their new h one after another, upward at one step and downward at the next. A band's sum has three
pieces: from the units below it, from those above it, and from its own.

When a band's turn comes, the units on one side have their new h already. That side's weights then
serve this step and the next in one product, and the next step, which comes from the other side,
finds the piece done. Each step reads one triangle of R, and the bands' own squares.

The sum is (below + above) + own whichever side comes first, and also where steps share nothing,
so that its bits depend on none of this.
"""

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.kernels.ops.phase import Phase, Range, Strided, multiply


@inlined
def looks_ahead(starts: list[int], step: int) -> bool:
    """Whether a step can begin the next: its source and its own rows must lie alike."""
    rows = starts[step + 2] - starts[step + 1]
    return starts[step + 1] - starts[step] == rows == starts[step + 3] - starts[step + 2]


@inlined
def _own_lines(phase: Phase, band: int) -> Range:
    low = phase.first_line + band * phase.band_lines
    return low, min(low + phase.band_lines, phase.lines)


@inlined
def multiply_whole(
    phase: Phase, a: Strided, rows: int, band: int, blocks: Range, turned: int
) -> None:
    low, high = _own_lines(phase, band)
    above, zeros = (high, phase.lines), (phase.start, 0)
    multiply(phase, a, rows, blocks, above, high - low, zeros, phase.out.address, turned)


@inlined
def multiply_paired(
    phase: Phase,
    a: Strided,
    rows: int,
    band: int,
    blocks: Range,
    turned: int,
    begun: bool,
    ahead: bool,
) -> None:
    """`out` holds this step's sums, then the piece that is done early, then zeros.

    So one product, which starts from the last two, completes one and begins the next.
    """
    low, high = _own_lines(phase, band)
    below, above, zeros = (0, low), (high, phase.lines), (phase.start, 0)
    near, far = (above, below) if turned else (below, above)
    out, stride = phase.out.address, phase.out.stride
    early = out + rows * stride
    if not begun:
        multiply(phase, a, rows, blocks, far, 0, zeros, early, turned)
        multiply(phase, a, rows, blocks, (0, 0), 0, zeros, early + rows * stride, turned)
    multiply(phase, a, 2 * rows if ahead else rows, blocks, near, 0, (early, stride), out, turned)
    multiply(phase, a, rows, blocks, (low, high), 0, (out, stride), out, turned)
