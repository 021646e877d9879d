"""What the ops of a running call share."""

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.structs import Struct

# Why a call did not run, or did not finish.
OK, BAD_LENGTH, BAD_ID, NEEDS_WORKERS = range(4)

SHARE_UNIT = 1024  # an op's work per row counts in these parts of what is worth a thread
LEAST_ROWS = 3  # fewer rows take as long as this many: their time goes into reading weights

_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1


class Call(Struct):
    """One crossing into compiled code."""

    program: int = 0
    tensors: int = 0  # an address for each slot
    steps: int = 0
    extent: int = 0  # steps that the caller's tensors have room for
    batch: int = 0
    team: int = 0
    threads: int = 0  # that each lane may use
    least_share: int = 0  # the work that is worth a thread now, where it is usually SHARE_UNIT
    status: int = 0
    keys: int = 0  # one for each row, the longest first


class Lane(Struct):
    """The share of the batch that one copy of the program takes: every `pitch`-th key."""

    call: Call
    stages: list[int]  # see `run_lane`
    keys: list[int]
    pitch: int = 0
    rows: int = 0


class Chain(Struct):
    """Ops that are applied in order to one run of steps after another.

    A run's values lie in `Rows`, step after step, each step holding only the rows that have not
    ended. As rows are sorted by length, a row keeps its place within every step.
    """

    lane: Lane
    ops: list[int]  # task, op and work per row, for each op; then 0
    capacity: int  # rows in a run
    reverse: bool  # step 0 is each row's last time
    backward: bool  # takes the last run first
    pooled: bool  # has one step, in every row
    is_leg: bool = False  # of a relay

    # The current run. Step i begins at row starts[i + 1], for i from -1 to steps + 1.
    starts: list[int]
    first_step: int = 0
    steps: int = 0
    rows: int = 0
    earlier_rows: int = 0  # of the run before
    later_rows: int = 0  # that go on after this run
    first_row: int = 0  # in the whole sequence
    opening: bool = True  # the first run to be taken
    closing: bool = False
    threads: int = 0


class Rows(Struct):
    """float32 rows that are padded to whole vectors. A stride of zero repeats one row."""

    address: int
    stride: int
    advance: int = 0  # the stride, if every run's rows are kept; else runs share the memory


@inlined
def row_address(rows: Rows, chain: Chain, row: int) -> int:
    return rows.address + chain.first_row * rows.advance + row * rows.stride


@inlined
def key_of(length: int, number: int) -> int:
    """Keys sort by length, and then by the row's place in the caller's batch."""
    return length << _ROW_BITS | _ROW_MASK - number


@inlined
def length_in(key: int) -> int:
    return key >> _ROW_BITS


@inlined
def number_in(key: int) -> int:
    return _ROW_MASK - (key & _ROW_MASK)


@inlined
def length_of(lane: Lane, row: int) -> int:
    return length_in(lane.keys[row * lane.pitch])


@inlined
def portion(count: int, part: int, parts: int) -> tuple[int, int]:
    if parts == 1:
        return 0, count
    return count * part // parts, count * (part + 1) // parts


@inlined
def shares_of(chain: Chain, rows: int, work: int) -> int:
    if chain.threads == 1:
        return 1
    return max(1, min(chain.threads, max(rows, LEAST_ROWS) * work // chain.lane.call.least_share))
