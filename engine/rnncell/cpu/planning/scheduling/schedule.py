"""How a call is divided: among threads, and into runs of steps."""

from dataclasses import dataclass, replace

from rnncell.cpu.planning.scheduling import pipeline_cut as relay
from rnncell.cpu.runtime.call_state import LEAST_ROWS, SHARE_UNIT

# Work counts float32 multiply-adds, of which a core does some 50,000 to 100,000 a microsecond.
MIN_SHARE = 50_000  # less is not worth handing to another thread
_SHARES_TO_WAKE = 8  # a thread that would get fewer in the whole call is not worth waking
CACHE_BYTES = 768 << 10  # weights that stay in a core's own cache
NEAR_BYTES = 8 << 20  # weights that stay in the shared cache
_BYTES_PER_ROW = 128 << 10  # a thread that reads all weights needs a row for each of these ...
_MOST_ROWS = 48  # ... up to so many, with which it does not wait even for memory
_TURN_ROWS = 256


@dataclass(frozen=True)
class Load:
    """What a schedule needs to know of a network."""

    work: int  # of one row at one step
    step_work: int  # of one row in the largest recurrent product
    step_bytes: int  # the weights that one scan reads at every step
    run_bytes: int  # the weights that a run reads
    row_bytes: int  # the widest row
    directions: int
    pieces: tuple[relay.Piece, ...]  # of the first chain


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    threads: int
    lanes: int  # parts of the batch that go through the network on their own, one thread each
    turns: int  # further parts that a lane takes one after another, so that each fits the cache
    side_by_side: bool  # the directions have one thread each
    run_rows: int
    handover: int | None = None  # how many pieces the first leg has, in a relay

    @property
    def lane_rows(self) -> int:
        return -(-self.batch // (self.lanes * self.turns))

    @property
    def has_many_runs(self) -> bool:
        return self.run_rows < self.steps * self.lane_rows

    @property
    def lane_threads(self) -> int:
        return self.threads if self.lanes == 1 else 1


def in_share_units(work: int) -> int:
    return min(-(-work * SHARE_UNIT // MIN_SHARE), 1 << 30)


def schedule(load: Load, steps: int, batch: int, threads: int, train: bool) -> Schedule:
    """Threads that never meet beat threads that meet at every step, unless dividing the units is
    what lets each core keep its weights in its cache."""
    steps, batch = max(steps if batch else 0, 1), max(batch, 1)
    shares = max(steps * batch, LEAST_ROWS) * load.work // MIN_SHARE
    threads = max(1, min(threads, shares // _SHARES_TO_WAKE))

    read = load.step_bytes if steps > 1 else load.run_bytes
    rows_per_lane = min(max(read // _BYTES_PER_ROW, LEAST_ROWS), _MOST_ROWS)
    units_divide = max(batch, LEAST_ROWS) * load.step_work >= min(threads, 4) * MIN_SHARE
    lanes, side_by_side = 1, False
    if batch >= threads * rows_per_lane:
        lanes = threads
    elif units_divide:
        side_by_side = load.directions == threads == 2 and read <= CACHE_BYTES
    elif load.directions == 2 and min(threads, batch) <= 2:
        side_by_side = True
    elif batch > 1:
        lanes = min(threads, batch)
    elif shares < 4 * _SHARES_TO_WAKE:
        threads = 1  # only the input products could be divided

    turns = 1 if train else -(-batch // (lanes * _TURN_ROWS))  # backward needs every row kept

    # A run is long enough to repay reading the weights again, and short enough for its sums to
    # be in the cache when the recurrence comes for them.
    lane_rows = -(-batch // (lanes * turns))
    run_rows = min(96 if load.run_bytes <= NEAR_BYTES else 240, NEAR_BYTES // load.row_bytes)
    run_rows = min(steps * lane_rows, max(lane_rows, run_rows))
    plan = Schedule(steps, batch, threads, lanes, turns, side_by_side, run_rows)
    return plan if train else _relayed_if_quicker(load, plan)


def _relayed_if_quicker(load: Load, plan: Schedule) -> Schedule:
    """A relay's runs are short, so it suits only weights that are cheap to read again."""
    steps, batch = plan.steps, plan.batch
    is_light = load.run_bytes <= NEAR_BYTES // 2 and 2 * batch <= plan.run_rows
    if plan.threads == 1 or load.directions == 2 or not is_light:
        return plan
    time, handover, run_steps = relay.quickest(load.pieces, steps, batch, plan.run_rows)
    if time >= relay.time_without(load.pieces, steps, plan.lane_rows, plan.lane_threads):
        return plan
    return replace(plan, lanes=1, run_rows=run_steps * batch, handover=handover)
