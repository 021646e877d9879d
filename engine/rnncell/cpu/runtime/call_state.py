"""What the ops of a running call share."""

from typing import Any, NamedTuple

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.structs import Atomic, Struct, struct_at

# How a call ended.
OK, BAD_LENGTH, BAD_ID, NEEDS_WORKERS, CANCELLED = range(5)

# A *grain* is the least work that is worth a thread. Ops count their work in fractions of it.
UNITS_IN_GRAIN = 1024
LEAST_ROWS = 3  # fewer rows take as long as this many: their time goes into reading weights

_NUMBER_BITS = 32
_NUMBER_MASK = (1 << _NUMBER_BITS) - 1


class CallState(Struct):
    """One crossing into compiled code."""

    program: int = 0
    tensors: int = 0  # an address for each base
    steps: int = 0
    extent: int = 0  # steps that the caller's tensors have room for
    batch: int = 0
    pool: int = 0
    threads: int = 0  # that each shard may use
    grain: int = 0  # in units of work: more than usual while the workers are far away
    status: int = 0
    keys: int = 0  # one for each row, the longest first; see `key_of`
    cancel_flag: int = 0  # the address of a `CancelFlag`, or 0


class CancelFlag(Struct):
    is_set: Atomic


class Level(NamedTuple):
    """Time loops that need nothing from each other. Each is one part of the task."""

    task: int
    argument: Any
    parts: int


class Shard(Struct):
    """The rows of the batch that one copy of the program takes: those of every `pitch`-th key."""

    call: CallState
    levels: list[Level]
    keys: list[int]
    pitch: int = 0
    rows: int = 0


class Op(NamedTuple):
    """A task over the rows of a time tile."""

    task: int
    argument: Any
    work: int  # units in each row, or 0 if threads cannot divide it


class TimeLoop(Struct):
    """Ops that are applied in order to one *time tile* after another: a few steps of every row.

    A tile's values lie in `Rows`, step after step, each step holding only the rows that have not
    ended. As rows are sorted by length, a row keeps its place within every step.
    """

    shard: Shard
    ops: list[Op]
    capacity: int  # the most rows in a tile, over all its steps
    reverse: bool  # step 0 is each row's last time
    backward: bool  # takes the last tile first
    pooled: bool  # has one step, in every row
    is_stage: bool = False  # of a pipeline

    # The current tile.
    starts: list[int]  # see `start_of`
    first_step: int = 0
    steps: int = 0
    rows: int = 0
    earlier_rows: int = 0  # of the tile that was taken before it
    later_rows: int = 0  # that go on after it
    first_row: int = 0  # in the whole sequence
    opening: bool = True  # it is the first to be taken
    closing: bool = False  # it is the last to be taken
    threads: int = 0


class Rows(Struct):
    """float32 rows that are padded to whole vectors. A stride of zero repeats one row."""

    address: int
    stride: int
    advance: int = 0  # the stride, if every tile's rows are kept; else tiles share the memory


@inlined
def start_of(starts: list[int], step: int) -> int:
    """The row at which a step of the tile begins, for steps from -1 to one past its end.

    Step -1 is the state before the tile, in the rows before row 0.
    """
    return starts[step + 1]


@inlined
def rows_in(starts: list[int], step: int) -> int:
    """The rows of a step, from -1 to the tile's end, where there are none."""
    return starts[step + 2] - starts[step + 1]


@inlined
def row_address(rows: Rows, loop: TimeLoop, row: int) -> int:
    return rows.address + loop.first_row * rows.advance + row * rows.stride


@inlined
def key_of(length: int, number: int) -> int:
    """Keys sort by length, and then by the row's number in the caller's batch, lowest first."""
    return (length << _NUMBER_BITS) | (_NUMBER_MASK - number)


@inlined
def length_in(key: int) -> int:
    return key >> _NUMBER_BITS


@inlined
def number_in(key: int) -> int:
    return _NUMBER_MASK - (key & _NUMBER_MASK)


@inlined
def length_of(shard: Shard, row: int) -> int:
    return length_in(shard.keys[row * shard.pitch])


@inlined
def portion(count: int, part: int, parts: int) -> tuple[int, int]:
    """Where one part of `count` things begins and ends."""
    if parts == 1:
        return 0, count
    return count * part // parts, count * (part + 1) // parts


@inlined
def parts_for(loop: TimeLoop, rows: int, work: int) -> int:
    """How many threads are worth using on these rows, with `work` units in each."""
    if loop.threads == 1:
        return 1
    grains = max(rows, LEAST_ROWS) * work // loop.shard.call.grain
    return max(1, min(loop.threads, grains))


@inlined
def stops_here(call: CallState) -> bool:
    """Whether the call has been cancelled. If so, that becomes its status."""
    if call.cancel_flag and struct_at(CancelFlag, call.cancel_flag).is_set:
        call.status = CANCELLED
        return True
    return False
