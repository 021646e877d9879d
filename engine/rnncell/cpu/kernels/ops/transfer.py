"""Moving values between a run's rows and whole tensors, in any format.

The other ops see only sorted, padded rows: formats, lengths and directions end here.
"""

from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.moving import ADD, CLEAR, COPY, FILL, copy_vectors, move
from rnncell.cpu.runtime.call_state import (
    Chain,
    Rows,
    length_in,
    length_of,
    number_in,
    portion,
    row_address,
)
from rnncell.cpu.targets import LANES

# A tensor's format. A private one belongs to the lane, and has its rows in the lane's order.
TIME_MAJOR, BATCH_MAJOR, PACKED, PRIVATE = range(4)

# Which of a row's steps move.
(
    EACH,  # every step, to or from its own time
    EACH_TO_ONE,  # every step, to `time`
    LAST,  # the last step, if there is one
    LAST_OR_INITIAL,  # the last step, or else the state before the first
    INITIAL,  # the state before the first step
    OPENING,  # one row each, before the first run
    CLOSING,  # one row each, after the last run
    PADDING,  # the times past its length, which become zero
) = range(8)


class Transfer(Struct):
    """Reading an absent tensor gives zeros, and writing to one does nothing."""

    chain: Chain
    rows: Rows
    count: int  # floats in a row
    selection: int
    reads: bool  # from the tensor
    adds: bool

    tensor: int  # or 0
    format: int
    width: int
    column: int  # where in the width the rows begin
    time: int
    block_n: int
    block_width: int


@inlined
def _steps(chain: Chain, selection: int) -> tuple[int, int]:
    """The steps that may have something to move, counted from the run's first."""
    lane = chain.lane
    if selection == INITIAL:
        return -1, 0 if chain.opening else -1
    if selection == OPENING:
        return 0, chain.opening
    if selection == CLOSING:
        return 0, chain.closing
    if selection == PADDING:  # the last run also takes the times that no row reaches
        last = chain.steps if chain.later_rows else lane.call.steps - chain.first_step
        return max(0, length_of(lane, lane.rows - 1) - chain.first_step), last
    if selection in (LAST, LAST_OR_INITIAL) and chain.later_rows == lane.rows:
        return 0, 0
    return -1 if selection == LAST_OR_INITIAL and chain.first_step == 0 else 0, chain.steps


@inlined
def _rows(chain: Chain, selection: int, step: int) -> tuple[int, int]:
    """The rows that move at a step. Those that go on longest come first."""
    starts = chain.starts
    going = starts[step + 2] - starts[step + 1] if step < chain.steps else 0
    if selection in (EACH, EACH_TO_ONE):
        return 0, going
    if selection in (LAST, LAST_OR_INITIAL):
        later = starts[step + 3] - starts[step + 2] if step + 1 < chain.steps else chain.later_rows
        return later, going
    return going if selection == PADDING else 0, chain.lane.rows


@inlined
def _strides(op: Transfer, column: int) -> tuple[int, int, int, int]:
    """The column's address at `op.time`, the bytes between times and rows, and a block's rows."""
    lane, row_bytes, block_n = op.chain.lane, 4 * op.width, 1
    batch = lane.call.batch
    time_bytes = row_bytes * (lane.rows if op.format == PRIVATE else batch)
    if op.format == BATCH_MAJOR:
        time_bytes, row_bytes = row_bytes, row_bytes * lane.call.extent
    elif op.format == PACKED:
        block_n = batch if batch % op.block_n else op.block_n
        column += (column - column % op.block_width) * (block_n - 1)
    return op.tensor + 4 * column + op.time * time_bytes, time_bytes, row_bytes, block_n


@inlined
def _move_columns(op: Transfer, first: int, count: int, action: int, part: int, parts: int) -> None:
    chain, selection, reads, private = op.chain, op.selection, op.reads, op.format == PRIVATE
    lane, starts, keys, pitch = chain.lane, chain.starts, chain.lane.keys, chain.lane.pitch
    rows, stride = row_address(op.rows, chain, 0) + 4 * first, op.rows.stride
    origin, time_bytes, row_bytes, block_n = _strides(op, op.column + first)
    within_block = 4 * op.block_width - row_bytes
    step_bytes, length_bytes = time_bytes if selection in (EACH, PADDING) else 0, 0
    if selection == EACH and chain.reverse:  # a row's time counts down from its own length
        step_bytes, length_bytes = -time_bytes, time_bytes
    origin += chain.first_step * step_bytes - length_bytes

    def move_one(row: int, step: int) -> None:
        key = keys[row * pitch]
        n = row if private else number_in(key)
        there = origin + step * step_bytes + length_in(key) * length_bytes + n * row_bytes
        if block_n > 1:
            there += n % block_n * within_block
        here = 0 if selection == PADDING else rows + (starts[step + 1] + row) * stride
        move(here if reads else there, there if reads else here, count, action)

    begin, end = _steps(chain, selection)
    lowest, highest = portion(lane.rows, part, parts)
    if selection == EACH and highest - lowest < end:  # the longer loop goes inside
        for row in range(lowest, highest):
            for step in range(min(end, length_of(lane, row) - chain.first_step)):
                move_one(row, step)
        return
    for step in range(begin, end):
        low, high = _rows(chain, selection, step)
        for row in range(max(low, lowest), min(high, highest)):
            move_one(row, step)


@Kernel
def run_transfer(op: Transfer, _: int, part: int, parts: int) -> None:
    count, (begin, end) = op.count, _steps(op.chain, op.selection)
    if begin >= end or not (op.reads or op.tensor):
        return
    action = ADD if op.adds else FILL if op.reads else COPY
    in_pieces = op.format == PACKED and op.tensor != 0
    if op.selection == PADDING:
        action = CLEAR
    elif not op.tensor:
        action, count = CLEAR, (count + LANES - 1) // LANES * LANES
    elif op.reads and in_pieces and (op.block_width | op.column) % LANES:
        action = COPY  # FILL could run over the row's end
        _move_columns(op, (count - 1) // LANES * LANES, LANES, CLEAR, part, parts)
    done = 0
    while done < count:
        piece = count - done
        if in_pieces:
            piece = min(piece, op.block_width - (op.column + done) % op.block_width)
        _move_columns(op, done, piece, action, part, parts)
        done += piece


class Shift(Struct):
    chain: Chain
    source: Rows
    target: Rows
    vectors: int


@Kernel
def run_carry(op: Shift, _: int, part: int, parts: int) -> None:
    """Put the earlier run's last step where this one looks for the state before its first."""
    chain = op.chain
    if not chain.opening:
        rows = -chain.starts[0]
        source = row_address(op.source, chain, chain.earlier_rows - rows)
        floats = rows * op.source.stride // 4
        move(row_address(op.target, chain, -rows), source, floats, COPY)


@Kernel
def run_delay(op: Shift, _: int, part: int, parts: int) -> None:
    """Give each row of the target the source's value of one step earlier."""
    chain, starts = op.chain, op.chain.starts
    first, last = portion(chain.steps, part, parts)
    for step in range(first, last):
        for row in range(starts[step + 2] - starts[step + 1]):
            source = row_address(op.source, chain, starts[step] + row)
            copy_vectors(row_address(op.target, chain, starts[step + 1] + row), source, op.vectors)
