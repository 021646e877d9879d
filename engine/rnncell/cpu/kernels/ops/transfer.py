"""Moving values between a time tile's rows and whole tensors, in any format.

The other ops see only sorted, padded rows: formats, lengths and directions end here. A transfer
answers three separate questions:

- Which steps and rows move? Its selection says (`selections.py`).
- Where does each lie in the tensor? Its format says, through an `Addressing`.
- What is done with the floats? `run_transfer` picks one of the actions in `copying.py`.
"""

from typing import NamedTuple

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.copying import ADD, CLEAR, COPY, FILL, move_rows
from rnncell.cpu.kernels.ops.selections import EACH, PADDING, selected_rows, selected_steps
from rnncell.cpu.runtime.call_state import (
    Rows,
    TimeLoop,
    length_in,
    length_of,
    number_in,
    portion,
    row_address,
    start_of,
)

# A tensor's format.
TIME_MAJOR = 0  # (time, row, column)
BATCH_MAJOR = 1  # (row, time, column)
PACKED = 2  # (time, block of rows, block of columns, row, column)
PRIVATE = 3  # time-major, but the shard's own, with the shard's rows in their sorted order


class Transfer(Struct):
    """Reading an absent tensor gives zeros, and writing to one does nothing."""

    loop: TimeLoop
    rows: Rows
    count: int  # floats in a row
    selection: int
    reads: bool  # from the tensor
    adds: bool

    tensor: int  # or 0
    format: int
    width: int
    column: int  # where in the width the rows begin
    time: int  # for selections that do not follow the steps
    block_n: int
    block_width: int


class Addressing(NamedTuple):
    """Where one column of the tensor lies, for row n with a given length, at a step of the tile:

    origin + step * step_bytes + length * length_bytes + n * row_bytes + n % block_n * block_bytes
    """

    origin: int
    step_bytes: int
    length_bytes: int
    row_bytes: int
    block_n: int
    block_bytes: int


@inlined
def _addressing(op: Transfer, column: int) -> Addressing:
    loop = op.loop
    call = loop.shard.call
    row_bytes = 4 * op.width
    time_bytes = row_bytes * call.batch
    block_n = 1
    if op.format == PRIVATE:
        time_bytes = row_bytes * loop.shard.rows
    elif op.format == BATCH_MAJOR:
        time_bytes = row_bytes
        row_bytes *= call.extent
    elif op.format == PACKED:
        block_n = call.batch if call.batch % op.block_n else op.block_n
        in_earlier_blocks = column - column % op.block_width
        column += in_earlier_blocks * (block_n - 1)  # they lie before it for all the block's rows

    origin = op.tensor + 4 * column + op.time * time_bytes
    step_bytes = length_bytes = 0
    if op.selection == EACH and loop.reverse:  # time = length - 1 - step
        origin -= time_bytes
        step_bytes = -time_bytes
        length_bytes = time_bytes
    elif op.selection in (EACH, PADDING):
        step_bytes = time_bytes
    return Addressing(
        origin=origin + loop.first_step * step_bytes,
        step_bytes=step_bytes,
        length_bytes=length_bytes,
        row_bytes=row_bytes,
        block_n=block_n,
        block_bytes=4 * op.block_width - row_bytes,  # within a block, rows are closer together
    )


@inlined
def _address(tensor: Addressing, n: int, length: int, step: int) -> int:
    address = tensor.origin + step * tensor.step_bytes + length * tensor.length_bytes
    address += n * tensor.row_bytes
    if tensor.block_n > 1:
        address += n % tensor.block_n * tensor.block_bytes
    return address


@inlined
def _move_columns(op: Transfer, first: int, count: int, action: int, part: int, parts: int) -> None:
    """Move `count` floats of each selected row, from its column `first` on."""
    # Read up front, since LLVM must assume that any move may change the structs.
    loop = op.loop
    selection = op.selection
    reads = op.reads
    is_private = op.format == PRIVATE
    starts = loop.starts
    keys = loop.shard.keys
    pitch = loop.shard.pitch
    tile = row_address(op.rows, loop, 0) + 4 * first
    stride = op.rows.stride
    tile_step_bytes = stride * loop.shard.rows
    tensor = _addressing(op, op.column + first)

    def move_steps(row: int, step: int, steps: int) -> None:
        """Of one row. If there are several, each must have all of the shard's rows."""
        key = keys[row * pitch]
        in_tensor = _address(tensor, row if is_private else number_in(key), length_in(key), step)
        # Padding has no rows in the tile, and its steps may lie past the tile's end.
        in_tile = 0 if selection == PADDING else tile + (start_of(starts, step) + row) * stride
        tile_rows = (in_tile, tile_step_bytes)
        tensor_rows = (in_tensor, tensor.step_bytes)
        target = tile_rows if reads else tensor_rows
        source = tensor_rows if reads else tile_rows
        move_rows(target, source, steps, count, action)

    first_step, last_step = selected_steps(loop, selection)
    first_row, last_row = portion(loop.shard.rows, part, parts)
    if selection == EACH and last_row - first_row < last_step:  # the longer loop goes inside
        no_row_ends = loop.rows == last_step * loop.shard.rows
        at_once = last_step if no_row_ends else 1
        for row in range(first_row, last_row):
            steps = min(last_step, length_of(loop.shard, row) - loop.first_step)
            step = 0
            while step < steps:
                move_steps(row, step, at_once)
                step += at_once
        return
    for step in range(first_step, last_step):
        low, high = selected_rows(loop, selection, step)
        for row in range(max(low, first_row), min(high, last_row)):
            move_steps(row, step, 1)


@Kernel
def run_transfer(op: Transfer, _: int, part: int, parts: int) -> None:
    first_step, last_step = selected_steps(op.loop, op.selection)
    if first_step >= last_step or not (op.reads or op.tensor):
        return

    count = op.count
    in_blocks = op.format == PACKED and op.tensor != 0
    if op.selection == PADDING:
        action = CLEAR
    elif not op.tensor:
        action = CLEAR
        count = (count + LANES - 1) // LANES * LANES  # the rows' padding too
    elif not op.reads:
        action = ADD if op.adds else COPY
    elif in_blocks and (op.block_width % LANES or op.column % LANES):
        # FILL could run over the row's end, so the last vector is cleared beforehand.
        action = COPY
        _move_columns(op, (count - 1) // LANES * LANES, LANES, CLEAR, part, parts)
    else:
        action = ADD if op.adds else FILL

    done = 0
    while done < count:  # a packed row is contiguous only within a block
        floats = count - done
        if in_blocks:
            floats = min(floats, op.block_width - (op.column + done) % op.block_width)
        _move_columns(op, done, floats, action, part, parts)
        done += floats
