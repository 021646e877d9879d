"""Where a step's product is cut into bands, and when steps pair up. See `kernels/bands.py`."""

from rnncell.cpu.kernels.ops.phase import Phase
from rnncell.cpu.planning.memory import round_up
from rnncell.cpu.planning.scheduling.schedule import (
    CACHE_BYTES,
    NEAR_BYTES,
    Schedule,
    in_share_units,
)
from rnncell.cpu.planning.weight_arena import Matrix
from rnncell.cpu.targets import LANES, PANEL

_MOST_BANDS = 8  # more would save little reading, and cost more calls
_LEAST_BYTES = 96 << 10  # smaller weights stay mostly in L1
_LEAST_PIECE = 8  # lines


def _band_blocks(matrix: Matrix) -> int:
    """The cuts settle the order of a sum, so they follow from the matrix alone."""
    if matrix.nbytes < _LEAST_BYTES or matrix.arithmetic.scaled:
        return matrix.blocks  # an int8 row has no scale until all its units are known
    threads = 2 if matrix.nbytes > CACHE_BYTES else 1  # that can divide a band evenly
    return round_up(-(-matrix.blocks // _MOST_BANDS), threads * matrix.bundle)


def cut(phase: Phase, matrix: Matrix) -> None:
    size, third = _band_blocks(matrix), matrix.lines // 3
    if size < matrix.blocks:
        phase.bands, phase.band_blocks = -(-matrix.blocks // size), size
        phase.band_lines = size * LANES // matrix.arithmetic.group
        phase.depth_block = matrix.lines  # two pieces can change places only if each is one sum
    elif matrix.columns <= PANEL * LANES and third >= _LEAST_PIECE and not matrix.arithmetic.scaled:
        # So few sums would each wait for their last multiply-add. Three pieces run side by side.
        phase.first_line = phase.band_lines = third


def can_pair(matrix: Matrix, schedule: Schedule) -> bool:
    """More rows would keep the multipliers busy for as long as the weights take to come."""
    few_rows = schedule.lane_rows <= (3 if matrix.nbytes <= NEAR_BYTES else 8)
    return few_rows and schedule.steps > 1 and _band_blocks(matrix) < matrix.blocks


def pair(phase: Phase, matrix: Matrix, threads: int) -> None:
    """Threads that divide a step either give up the pairs or meet after each band, so that it
    takes more work than usual to repay them."""
    phase.pairs, phase.work = True, in_share_units(matrix.cost * 7 // 10)
    if phase.band_blocks >= threads * matrix.bundle:
        phase.band_work = in_share_units(matrix.cost * 4 // 10 * phase.band_blocks // phase.blocks)
