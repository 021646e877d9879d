"""Moving values between a run's rows and whole tensors, in any format.

The other ops see only sorted, padded rows: formats, lengths and directions end here.
"""

from rnncell.kernels.cpu import LANES
from rnncell.kernels.jit import Kernel, inlined
from rnncell.kernels.moving import ADD, CLEAR, COPY, FILL, copy_vectors, move
from rnncell.kernels.state import (
    ROW_BITS,
    ROW_MASK,
    Chain,
    Rows,
    length_of,
    number_of,
    portion,
    row_address,
)
from rnncell.kernels.structs import Struct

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
) = range(7)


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
def _move_steps(
    op: Transfer,
    begin: int,
    end: int,
    done: int,
    piece: int,
    action: int,
    pads: bool,
    part: int,
    parts: int,
) -> None:
    """Move `piece` floats from column `done` of the rows, in the run's steps `begin` to `end`.

    If it `pads`, it takes the rows that have ended instead.
    """
    chain, selection, layout, reads = op.chain, op.selection, op.format, op.reads
    lane, starts, keys, pitch = chain.lane, chain.starts, chain.lane.keys, chain.lane.pitch
    rows, stride = row_address(op.rows, chain, 0) + 4 * done, op.rows.stride
    lowest, highest = portion(lane.rows, part, parts)

    batch, column, row_bytes = lane.call.batch, op.column + done, 4 * op.width
    time_stride = row_bytes * (lane.rows if layout == PRIVATE else batch)
    block_n, block_bytes = 1, 4 * op.block_width
    if layout == BATCH_MAJOR:
        time_stride, row_bytes = row_bytes, row_bytes * lane.call.extent
    elif layout == PACKED:
        block_n = batch if batch % op.block_n else op.block_n
        column += (column - column % op.block_width) * (block_n - 1)
    origin = op.tensor + 4 * column + op.time * time_stride
    if selection != EACH:
        time_stride = 0
    # Going in reverse, a row's time counts down from its own length.
    length_stride = time_stride if chain.reverse and not pads else 0
    time_stride -= 2 * length_stride
    origin += chain.first_step * time_stride - length_stride

    steps = chain.steps
    if selection == EACH and not pads and highest - lowest < steps and block_n == 1:
        for row in range(lowest, highest):  # the longer loop goes inside
            length, n = length_of(lane, row), row if layout == PRIVATE else number_of(lane, row)
            there = origin + length * length_stride + n * row_bytes
            for step in range(min(steps, length - chain.first_step)):
                near = rows + (starts[step + 1] + row) * stride
                move(near if reads else there, there if reads else near, piece, action)
                there += time_stride
        return
    for step in range(begin, end):
        here = starts[min(step, steps) + 1]
        first, last = 0, starts[min(step, steps) + 2] - here
        if pads:
            first, last = last, highest
        elif selection >= INITIAL:
            last = highest
        elif selection >= LAST:
            first = starts[step + 3] - starts[step + 2] if step + 1 < steps else chain.later_rows
        for row in range(max(first, lowest), min(last, highest)):
            key = keys[row * pitch]
            n = row if layout == PRIVATE else ROW_MASK - (key & ROW_MASK)
            there = origin + step * time_stride + (key >> ROW_BITS) * length_stride + n * row_bytes
            if block_n > 1:
                there += n % block_n * (block_bytes - row_bytes)
            near = rows + (here + row) * stride
            move(near if reads else there, there if reads else near, piece, action)


@Kernel
def run_transfer(op: Transfer, _: int, part: int, parts: int) -> None:
    chain, selection, count = op.chain, op.selection, op.count
    begin, end = 0, chain.steps
    if selection == LAST_OR_INITIAL and chain.first_step == 0:
        begin = -1
    elif selection == INITIAL:
        begin, end = -1, -1 + chain.opening
    elif selection >= OPENING:
        end = chain.opening if selection == OPENING else chain.closing
    if not (op.reads or op.tensor):
        return
    if LAST <= selection < INITIAL and chain.later_rows == chain.lane.rows:
        return
    action = CLEAR if not op.tensor else ADD if op.adds else FILL if op.reads else COPY
    if op.reads and not op.tensor:
        count = (count + LANES - 1) // LANES * LANES
    in_pieces = op.format == PACKED and op.tensor != 0
    if op.reads and in_pieces and (op.block_width | op.column) % LANES:
        action = COPY
        _move_steps(op, begin, end, (count - 1) // LANES * LANES, LANES, CLEAR, False, part, parts)

    # A sequence that goes to the caller is zero past each row's length.
    pads = selection == EACH and action == COPY and not op.reads and op.format != PRIVATE
    pads = (
        pads
        and not chain.pooled
        and length_of(chain.lane, chain.lane.rows - 1) < chain.lane.call.steps
    )
    done = 0
    while done < count:
        piece = count - done
        if in_pieces:
            piece = min(piece, op.block_width - (op.column + done) % op.block_width)
        _move_steps(op, begin, end, done, piece, action, False, part, parts)
        if pads:
            last_run = chain.first_step + end == length_of(chain.lane, 0)
            until = chain.lane.call.steps - chain.first_step if last_run else end
            _move_steps(op, begin, until, done, piece, CLEAR, True, part, parts)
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
