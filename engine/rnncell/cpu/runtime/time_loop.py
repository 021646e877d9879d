"""Cutting a shard's steps into time tiles, and applying a loop's ops to each."""

from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import count_of
from rnncell.cpu.runtime.call_state import Shard, TimeLoop, length_of, parts_for, stops_here
from rnncell.cpu.runtime.pool import run_parts


@inlined
def _steps_of(loop: TimeLoop, row: int) -> int:
    return 1 if loop.pooled else length_of(loop.shard, row)


@inlined
def _rows_at(shard: Shard, step: int, shortest: int) -> int:
    """How many rows are longer than `step`. They are sorted, and none is under `shortest`."""
    if step < shortest:
        return shard.rows
    low = 0
    high = shard.rows
    while low < high:
        middle = (low + high) >> 1
        if length_of(shard, middle) > step:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _following_steps(loop: TimeLoop, shortest: int, longest: int) -> tuple[int, int]:
    """As many of the steps after the current tile as fit in one."""
    first = last = loop.first_step + loop.steps
    rows = 0
    while last < longest:
        rows += _rows_at(loop.shard, last, shortest)
        if rows > loop.capacity:
            break
        last += 1
    return first, last


@inlined
def _preceding_steps(loop: TimeLoop, shortest: int) -> tuple[int, int]:
    """As many of the steps before the current tile as fit in one."""
    first = last = loop.first_step
    rows = 0
    while first > 0:
        rows += _rows_at(loop.shard, first - 1, shortest)
        if rows > loop.capacity:
            break
        first -= 1
    return first, last


@inlined
def _lay_out_steps(loop: TimeLoop, first: int, last: int, shortest: int) -> int:
    """Note where each of these steps begins, for `start_of`. Returns their rows in all."""
    shard = loop.shard
    starts = loop.starts
    starts[0] = -_rows_at(shard, first - 1, shortest)
    rows = 0
    for step in range(first, last):
        starts[step - first + 1] = rows
        rows += _rows_at(shard, step, shortest)
    starts[last - first + 1] = rows
    starts[last - first + 2] = rows
    return rows


@inlined
def _move_to_next_tile(loop: TimeLoop) -> None:
    longest = _steps_of(loop, 0)
    shortest = _steps_of(loop, loop.shard.rows - 1)
    if loop.backward:
        first, last = _preceding_steps(loop, shortest)
        loop.closing = first == 0
    else:
        first, last = _following_steps(loop, shortest, longest)
        loop.closing = last == longest
    rows = _lay_out_steps(loop, first, last, shortest)

    if loop.is_stage:  # rows that advance alternate between the halves of a double buffer
        loop.first_row = loop.capacity - loop.first_row
    elif loop.backward:
        loop.first_row -= rows
    else:
        loop.first_row += loop.rows
    loop.earlier_rows = loop.rows
    loop.later_rows = _rows_at(loop.shard, last, shortest) if last < longest else 0
    loop.first_step = first
    loop.steps = last - first
    loop.rows = rows


@inlined
def _move_to_end(loop: TimeLoop) -> None:
    loop.first_step = _steps_of(loop, 0)
    for row in range(loop.shard.rows):
        loop.first_row += _steps_of(loop, row)


@Kernel
def run_time_loop(loops: list[TimeLoop], threads: int, part: int, parts: int) -> None:
    """Take every time tile of one of the loops or, of a pipeline's stage, just the next."""
    loop = loops[part]
    call = loop.shard.call
    ops = loop.ops
    loop.threads = threads
    if loop.backward:
        _move_to_end(loop)
    while not stops_here(call):
        _move_to_next_tile(loop)
        for index in range(count_of(ops)):
            op = ops[index]
            op_parts = parts_for(loop, loop.rows, op.work)
            run_parts(call.pool, threads, op.task, op.argument, 0, op_parts)
        loop.opening = False
        if loop.closing or loop.is_stage:
            return
