"""Where a step's product is cut into bands, and when steps pair up. See `kernels/ops/bands.py`."""

from rnncell.cpu.emit.host import CPU, LANES
from rnncell.cpu.kernels.ops.phase import Phase
from rnncell.cpu.kernels.product.panels import Matrix
from rnncell.cpu.planning.scheduling.schedule import Schedule, work_units
from rnncell.cpu.runtime.alignment import ceil_div, round_up

_MOST_BANDS = 8  # more would save little reading, and cost more calls
_LEAST_BYTES = 2 * CPU.l1_bytes  # smaller weights stay mostly in L1
_LEAST_PIECE = 8  # lines


def _band_strips(matrix: Matrix) -> int:
    """The cuts settle the order of a sum, so they follow from the matrix alone."""
    if matrix.nbytes < _LEAST_BYTES or matrix.arithmetic.scaled:
        return matrix.strips  # a row of integers has no scale until all its units are known
    threads = 2 if matrix.nbytes > CPU.l2_bytes else 1  # that can divide a band evenly
    return round_up(ceil_div(matrix.strips, _MOST_BANDS), threads * matrix.bundle)


def cut(phase: Phase, matrix: Matrix) -> None:
    size = _band_strips(matrix)
    third = matrix.lines // 3
    if size < matrix.strips:
        phase.bands = ceil_div(matrix.strips, size)
        phase.band_strips = size
        phase.band_lines = size * LANES // matrix.arithmetic.group
        phase.depth_tile = matrix.lines  # two pieces can change places only if each is one sum
    elif matrix.panels == 1 and third >= _LEAST_PIECE and not matrix.arithmetic.scaled:
        # So few sums would each wait for their last multiply-add. Three pieces run side by side.
        phase.first_line = third
        phase.band_lines = third


def can_pair(matrix: Matrix, schedule: Schedule) -> bool:
    """More rows would keep the multipliers busy for as long as the weights take to come."""
    most_rows = 3 if matrix.nbytes <= CPU.l3_bytes else 8
    has_bands = _band_strips(matrix) < matrix.strips
    return has_bands and schedule.steps > 1 and schedule.batch_tile_rows <= most_rows


def pair(phase: Phase, matrix: Matrix, threads: int) -> None:
    """Let steps share their readings of the weights.

    Threads that divide such a step either give up the pairs or meet after each band. So its work
    is counted low: at 70% for the first way, and at 40% for the second.
    """
    phase.pairs = True
    phase.work = work_units(matrix.cost * 7 // 10)
    if phase.band_strips >= threads * matrix.bundle:
        phase.band_work = work_units(matrix.cost * 4 // 10 * phase.band_strips // phase.strips)
