"""How a call is divided: among threads, and into runs of steps."""

from dataclasses import dataclass

from rnncell.kernels.state import LEAST_ROWS, SHARE_UNIT

# Work counts float32 multiply-adds, of which a core does some 50,000 to 100,000 a microsecond.
MIN_SHARE = 60_000  # less is not worth handing to another thread
_SHARES_TO_WAKE = 16  # a call with less does not repay waking the team
_CACHE_BYTES = 768 * 1024  # weights that stay in a core's own cache
_ROWS_PER_READ = 24  # with this many rows, a thread hardly waits for weights wherever they are


@dataclass(frozen=True)
class Load:
    """What a schedule needs to know of a network."""

    work: int  # of one row at one step
    step_work: int  # of one row in the largest recurrent product
    step_bytes: int  # the weights that one sweep reads at every step
    run_bytes: int  # the weights that a run reads
    row_bytes: int  # the widest row
    directions: int


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    threads: int
    lanes: int  # parts of the batch that go through the network on their own, one thread each
    side_by_side: bool  # the directions have one thread each
    run_rows: int

    @property
    def lane_rows(self) -> int:
        return -(-self.batch // self.lanes)

    @property
    def has_many_runs(self) -> bool:
        return self.run_rows < self.steps * self.lane_rows

    @property
    def lane_threads(self) -> int:
        return self.threads if self.lanes == 1 else 1


def in_share_units(work: int) -> int:
    return min(-(-work * SHARE_UNIT // max(MIN_SHARE, 1)), 1 << 30)


def schedule(load: Load, steps: int, batch: int, threads: int) -> Schedule:
    """Threads that never meet beat threads that meet at every step, unless dividing the units is
    what lets each core keep its weights in its cache."""
    steps, batch = max(steps, 1), max(batch, 1)
    rows = max(batch, LEAST_ROWS)
    shares = max(steps * batch, LEAST_ROWS) * load.work // max(MIN_SHARE, 1)
    threads = max(1, min(threads, 2 * shares // _SHARES_TO_WAKE if MIN_SHARE else threads))

    units_divide = rows * load.step_work >= min(threads, 4) * MIN_SHARE
    cached = (load.step_bytes if steps > 1 else load.run_bytes) <= _CACHE_BYTES
    side_by_side = load.directions == 2 and threads > 1 and (threads == 2 or not units_divide)
    by_rows = not units_divide or batch >= threads * (LEAST_ROWS if cached else _ROWS_PER_READ)
    lanes = min(threads, batch) if by_rows else 1
    if side_by_side and lanes <= 2 and batch < 2 * _ROWS_PER_READ:
        lanes = 1

    # A run is long enough to repay reading the weights again, and short enough for its sums to
    # be in the cache when the recurrence comes for them.
    lane_rows = -(-batch // lanes)
    run_rows = 48 if load.run_bytes <= _CACHE_BYTES else 240
    run_rows = min(run_rows, max(1, (8 << 20) // load.row_bytes))
    run_rows = min(steps * lane_rows, max(lane_rows, run_rows))
    return Schedule(steps, batch, threads, lanes, side_by_side and lanes == 1, run_rows)
