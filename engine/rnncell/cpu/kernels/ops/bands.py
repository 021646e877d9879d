"""Reading R once for two steps.

With few rows, a step takes as long as reading R does. So the units are cut into bands, which get
their new h one after another, upward at one step and downward at the next. A band's sum has three
pieces: from the units below it, from those above it, and from its own.

When a band is reached, the units on one side have their new h already. That side's weights then
serve this step and the next in one product, and the next step, which comes from the other side,
finds the piece done. Each step reads one triangle of R, and the bands' own squares.

The sum is (below + above) + own whichever side comes first, and also where steps share nothing,
so that its bits depend on none of this.
"""

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.kernels.ops.phase import Phase, Range, Strided, multiply
from rnncell.cpu.runtime.call_state import rows_in


@inlined
def begins_next(starts: list[int], step: int) -> bool:
    """Whether a step can begin the next: its source's rows, its own and the next's must agree."""
    return rows_in(starts, step - 1) == rows_in(starts, step) == rows_in(starts, step + 1)


@inlined
def own_lines(phase: Phase, band: int) -> Range:
    low = phase.first_line + band * phase.band_lines
    return low, min(low + phase.band_lines, phase.lines)


@inlined
def multiply_whole(
    phase: Phase, a: Strided, rows: int, band: int, strips: Range, descending: int
) -> None:
    """All three pieces of a band's sum, for a step that shares nothing."""
    low, high = own_lines(phase, band)
    above = (high, phase.lines)
    zeros = (phase.start, 0)
    multiply(phase, a, rows, strips, above, zeros, phase.out.address, descending, high - low)


@inlined
def multiply_paired(
    phase: Phase,
    a: Strided,
    rows: int,
    band: int,
    strips: Range,
    descending: int,
    was_begun: bool,
    begins: bool,
) -> None:
    """A band's sum, for a step that `was_begun` by the one before, or that `begins` the next.

    `out` holds this step's sums, then the piece that is done early, then zeros. So one product,
    which starts from the last two, completes one step and begins the next.
    """
    own = own_lines(phase, band)
    below = (0, own[0])
    above = (own[1], phase.lines)
    updated = above if descending else below  # the side that has its new h
    waiting = below if descending else above

    stride = phase.out.stride
    sums = phase.out.address
    early = sums + rows * stride
    if not was_begun:
        zeros = (phase.start, 0)
        multiply(phase, a, rows, strips, waiting, zeros, early, descending, 0)
        multiply(phase, a, rows, strips, (0, 0), zeros, early + rows * stride, descending, 0)
    both = 2 * rows if begins else rows
    multiply(phase, a, both, strips, updated, (early, stride), sums, descending, 0)
    multiply(phase, a, rows, strips, own, (sums, stride), sums, descending, 0)
