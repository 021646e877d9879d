"""A time loop cut into two stages, which two threads take side by side, one time tile apart.

The threads meet once in a tile, where dividing the units would have them meet at every step.
"""

from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct, address_of
from rnncell.cpu.runtime.call_state import TimeLoop, stops_here
from rnncell.cpu.runtime.pool import run_parts

_SECOND, _FIRST = range(2)


class Pipeline(Struct):
    # The second stage first: as part 0 it falls to the caller, who wants its results.
    stages: list[TimeLoop]
    run_time_loop: int


@Kernel
def run_pipeline(pipeline: Pipeline, threads: int, part: int, parts: int) -> None:
    """A stage that runs alone has all the threads. Beside the other, it has one."""
    task = pipeline.run_time_loop
    first = pipeline.stages[_FIRST]
    state = first.shard.call
    call(task, pipeline.stages, threads, _FIRST, 2)
    while not (first.closing or stops_here(state)):
        run_parts(state.pool, threads, task, address_of(pipeline.stages), 1, 2)
    call(task, pipeline.stages, threads, _SECOND, 2)
