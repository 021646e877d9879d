"""How a call is divided: among threads, and into tiles of rows and of steps.

Work counts float32 multiply-adds, of which a core does some 50,000 to 100,000 a microsecond.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from rnncell.cpu.emit.host import CPU
from rnncell.cpu.planning.scheduling import pipeline_cut
from rnncell.cpu.runtime.alignment import ceil_div
from rnncell.cpu.runtime.call_state import LEAST_ROWS, UNITS_IN_GRAIN

GRAIN = 50_000  # less work is not worth handing to another thread
_GRAINS_TO_WAKE = 8  # a thread that would get fewer in the whole call is not worth waking

# A shard reads all the weights. It needs a row for each so many bytes of them, up to the number
# of rows with which it does not wait even for memory.
_WEIGHT_BYTES_PER_ROW = 128 << 10
_ROWS_TO_HIDE_MEMORY = 48

_BATCH_TILE_ROWS = 256
_TIME_TILE_ROWS = 96
_TIME_TILE_ROWS_FROM_MEMORY = 240  # where the weights do not stay in any cache


@dataclass(frozen=True)
class Workload:
    """What a schedule needs to know of a network."""

    work: int  # of one row at one step
    step_work: int  # of one row in the largest recurrent product
    step_bytes: int  # the weights that one scan reads at every step
    tile_bytes: int  # the weights that a time tile reads
    row_bytes: int  # the widest row
    directions: int
    sections: tuple[pipeline_cut.Section, ...]  # of the first time loop


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    threads: int
    shards: int  # parts of the batch that go through the network on their own, one thread each
    batch_tiles: int  # parts that a shard takes one after another, so that each fits the cache
    side_by_side: bool  # the directions have one thread each
    time_tile_rows: int  # counted over all its steps
    pipeline_cut: int | None = None  # in a pipeline, how many sections the first stage has

    @property
    def batch_tile_rows(self) -> int:
        return ceil_div(self.batch, self.shards * self.batch_tiles)

    @property
    def has_many_time_tiles(self) -> bool:
        return self.time_tile_rows < self.steps * self.batch_tile_rows

    @property
    def shard_threads(self) -> int:
        return self.threads if self.shards == 1 else 1


class _Division(Enum):
    """What the threads divide."""

    ROWS = auto()
    DIRECTIONS = auto()
    OPS = auto()  # each op that is large enough, a recurrence by its units
    NOTHING = auto()


def work_units(work: int) -> int:
    """Multiply-adds as the runtime counts them. The cap keeps a product with rows in 64 bits."""
    return min(ceil_div(work * UNITS_IN_GRAIN, GRAIN), 1 << 30)


def schedule(load: Workload, steps: int, batch: int, threads: int, train: bool) -> Schedule:
    if steps == 0 or batch == 0:  # an empty call still needs a program
        steps = 1
        batch = max(batch, 1)
    grains = max(steps * batch, LEAST_ROWS) * load.work // GRAIN
    threads = max(1, min(threads, grains // _GRAINS_TO_WAKE))

    division = _division(load, steps, batch, threads, grains)
    shards = min(threads, batch) if division is _Division.ROWS else 1
    # Backward needs every row kept, so a training pass has nothing to gain from batch tiles.
    batch_tiles = 1 if train else ceil_div(batch, shards * _BATCH_TILE_ROWS)
    plan = Schedule(
        steps=steps,
        batch=batch,
        threads=1 if division is _Division.NOTHING else threads,
        shards=shards,
        batch_tiles=batch_tiles,
        side_by_side=division is _Division.DIRECTIONS,
        time_tile_rows=_time_tile_rows(load, steps, ceil_div(batch, shards * batch_tiles)),
    )
    return plan if train else _pipelined_if_quicker(load, plan)


def _division(load: Workload, steps: int, batch: int, threads: int, grains: int) -> _Division:
    """Threads that never meet beat threads that meet at every step.

    The exception is where dividing the units lets each core keep its weights in its cache.
    """
    weight_bytes = load.step_bytes if steps > 1 else load.tile_bytes
    rows_for_a_shard = weight_bytes // _WEIGHT_BYTES_PER_ROW
    rows_for_a_shard = min(max(rows_for_a_shard, LEAST_ROWS), _ROWS_TO_HIDE_MEMORY)
    if batch >= threads * rows_for_a_shard:
        return _Division.ROWS

    step_is_worth_dividing = max(batch, LEAST_ROWS) * load.step_work >= min(threads, 4) * GRAIN
    if step_is_worth_dividing:
        one_direction_each = load.directions == threads == 2 and weight_bytes <= CPU.l2_bytes
        return _Division.DIRECTIONS if one_direction_each else _Division.OPS

    if load.directions == 2 and min(threads, batch) <= 2:
        return _Division.DIRECTIONS
    if batch > 1:
        return _Division.ROWS
    # Only the input products are left to divide, which takes a longer call to repay.
    return _Division.OPS if grains >= 4 * _GRAINS_TO_WAKE else _Division.NOTHING


def _time_tile_rows(load: Workload, steps: int, rows_in_step: int) -> int:
    """Enough to repay reading the weights again, and few enough for the sums to stay cached."""
    rows = _TIME_TILE_ROWS if load.tile_bytes <= CPU.l3_bytes else _TIME_TILE_ROWS_FROM_MEMORY
    rows = min(rows, CPU.l3_bytes // load.row_bytes)
    rows = max(rows, rows_in_step)
    return min(rows, steps * rows_in_step)


def _pipelined_if_quicker(load: Workload, plan: Schedule) -> Schedule:
    """A pipeline's time tiles are short, so it suits only weights that are cheap to read again."""
    is_light = load.tile_bytes <= CPU.l3_bytes // 2 and 2 * plan.batch <= plan.time_tile_rows
    if plan.threads == 1 or load.directions == 2 or not is_light:
        return plan
    cut = pipeline_cut.quickest(load.sections, plan.steps, plan.batch, plan.time_tile_rows)
    time_without = pipeline_cut.time_without(
        load.sections, plan.steps, plan.batch_tile_rows, plan.shard_threads
    )
    if cut.time >= time_without:
        return plan
    rows = cut.tile_steps * plan.batch
    return replace(plan, shards=1, time_tile_rows=rows, pipeline_cut=cut.sections)
