"""Which steps and rows of a time tile a transfer moves."""

from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.runtime.call_state import TimeLoop, length_of, rows_in

EACH = 0  # every step, to or from its own time
EACH_TO_ONE = 1  # every step, to one time
LAST = 2  # a row's last step, if it has one
LAST_OR_INITIAL = 3  # a row's last step, or else the state before the first
INITIAL = 4  # the state before the first step
OPENING = 5  # one row each, in the first tile to be taken
CLOSING = 6  # one row each, in the last tile to be taken
PADDING = 7  # the times past a row's length, which become zero


@inlined
def selected_steps(loop: TimeLoop, selection: int) -> tuple[int, int]:
    """The steps that may have something to move, counted from the tile's first."""
    shard = loop.shard
    nothing = (0, 0)
    if selection in (EACH, EACH_TO_ONE):
        return 0, loop.steps
    if selection == INITIAL:
        return (-1, 0) if loop.opening else nothing
    if selection == OPENING:
        return (0, 1) if loop.opening else nothing
    if selection == CLOSING:
        return (0, 1) if loop.closing else nothing
    if selection == PADDING:
        first = max(0, length_of(shard, shard.rows - 1) - loop.first_step)
        if loop.later_rows:
            return first, loop.steps
        return first, shard.call.steps - loop.first_step  # also the times that no row reaches

    if loop.later_rows == shard.rows:  # no row has its last step here
        return nothing
    if selection == LAST_OR_INITIAL and loop.first_step == 0:
        return -1, loop.steps
    return 0, loop.steps


@inlined
def selected_rows(loop: TimeLoop, selection: int, step: int) -> tuple[int, int]:
    """The rows that move at a step. Those that go on longest come first."""
    running = rows_in(loop.starts, step) if step < loop.steps else 0
    if selection in (EACH, EACH_TO_ONE):
        return 0, running
    if selection in (LAST, LAST_OR_INITIAL):
        going_on = rows_in(loop.starts, step + 1) if step + 1 < loop.steps else loop.later_rows
        return going_on, running
    if selection == PADDING:
        return running, loop.shard.rows
    return 0, loop.shard.rows
