"""Moving values between a run's rows and whole tensors, in any format.

The other ops see only sorted, padded rows: formats, lengths and directions end here.
"""

from rnncell.kernels.cpu import LANES, VECTOR_BYTES
from rnncell.kernels.intrinsics import emitted
from rnncell.kernels.jit import Kernel, inlined
from rnncell.kernels.state import ROW_MASK, Chain, Rows, length_of, portion, row_address
from rnncell.kernels.structs import Struct
from rnncell.kernels.vector import Emitter, Mask, Pointer, Word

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

COPY, ADD, CLEAR = range(3)


@emitted
def move(emit: Emitter, target: Word, source: Word, count: Word, action: Word) -> None:
    """Exactly `count` floats. A copy keeps their bits, so it serves for integers too."""
    whole = count // emit.cpu.lanes
    rest = count - whole * emit.cpu.lanes

    def one(chosen: int, offset: Word, mask: Mask | None) -> None:
        at: Pointer = target.pointer + offset
        values = emit.vec(0) if chosen == CLEAR else (source.pointer + offset).load(mask)
        at.store(values + at.load(mask) if chosen == ADD else values, mask)

    for chosen in (COPY, ADD, CLEAR):
        with emit.when(action.equals(chosen)):
            for index in emit.range(0, whole):
                one(chosen, index * emit.vector_bytes, None)
            with emit.when(rest):
                one(chosen, whole * emit.vector_bytes, emit.first_lanes(rest))


@inlined
def copy_vectors(target: int, source: int, vectors: int) -> None:
    move(target, source, vectors * LANES, COPY)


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


@Kernel
def run_transfer(op: Transfer, _: int, part: int, parts: int) -> None:
    chain, selection, reads, tensor = op.chain, op.selection, op.reads, op.tensor
    if selection in (INITIAL, OPENING) and not chain.opening:
        return
    if (selection == CLOSING and not chain.closing) or not (reads or tensor):
        return
    lane, starts, first_step, steps = chain.lane, chain.starts, chain.first_step, chain.steps
    job, layout, count = lane.call, op.format, op.count
    rows, stride = row_address(op.rows, chain, 0), op.rows.stride
    action = CLEAR if not tensor else ADD if op.adds else COPY

    row_bytes = 4 * op.width
    time_stride = row_bytes * (lane.rows if layout == PRIVATE else job.batch)
    if layout == BATCH_MAJOR:
        time_stride, row_bytes = row_bytes, row_bytes * job.extent
    block_n = job.batch if layout == PACKED and job.batch % op.block_n else op.block_n
    block_width = op.block_width

    first, last = portion(lane.rows, part, parts)
    for row in range(first, last):
        length = 1 if chain.pooled else length_of(lane, row)
        # The run's steps begin <= i < end move, step i at time + i * direction.
        begin, end, time, direction = -1, 0, op.time, 0
        if selection <= EACH_TO_ONE:
            begin, end = 0, min(steps, length - first_step)
            if selection == EACH:
                time, direction = first_step, 1
                if chain.reverse:
                    time, direction = length - 1 - first_step, -1
        elif selection <= LAST_OR_INITIAL:
            end = length - first_step
            begin = end - 1
            stateless = selection == LAST_OR_INITIAL and length == 0 and first_step == 0
            if not (0 < end <= steps or stateless):
                continue
        elif selection != INITIAL:
            begin, end = 0, 1
        pads = selection == EACH and chain.opening and not (reads or op.adds or chain.pooled)
        if begin >= end and not pads:
            continue

        if reads and count % LANES:
            for i in range(begin, end):
                padding = rows + (starts[i + 1] + row) * stride + count // LANES * VECTOR_BYTES
                move(padding, 0, LANES, CLEAR)

        n = row if layout == PRIVATE else ROW_MASK - (lane.keys[row * lane.pitch] & ROW_MASK)
        done = 0
        while done < count:
            column, piece = op.column + done, count - done
            place = tensor + n * row_bytes + 4 * column
            if layout == PACKED:
                inner_n, inner = n % block_n, column % block_width
                piece = min(piece, block_width - inner)
                inside = (column - inner) * block_n + inner_n * block_width + inner
                place = tensor + (n - inner_n) * row_bytes + 4 * inside
            for i in range(begin, end):
                there = place + (time + i * direction) * time_stride
                here = rows + (starts[i + 1] + row) * stride + 4 * done
                move(here if reads else there, there if reads else here, piece, action)
            if pads and layout != PRIVATE:
                for padded in range(length, job.steps):
                    move(place + padded * time_stride, 0, piece, CLEAR)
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
