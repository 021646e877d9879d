"""Whether a time loop is worth cutting into two stages, and where. See `runtime/pipeline.py`.

Times are estimates, in float32 multiply-adds.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rnncell.cpu.emit.host import CPU
from rnncell.cpu.runtime.alignment import ceil_div, round_up

_STEP_MEETING = 60_000  # what threads lose at each step if they divide its units
_TILE_MEETING = 150_000  # what the stages lose at each time tile
_DIVIDED = 1.3  # what a product's sums cost if several cores make them and one needs them


class Section(NamedTuple):
    """A stretch of a time loop, after which another thread could take over."""

    work: int  # of one row at one step
    is_recurrence: bool = False

    def step_time(self, rows: int, threads: int = 1) -> float:
        if not self.is_recurrence:
            return rows * self.work * min(1, _DIVIDED / threads)
        alone = (rows + 1) * self.work  # it waits for its weights, and for the step before
        return min(alone, alone / threads + _STEP_MEETING)


class PipelineCut(NamedTuple):
    time: float
    sections: int  # in the first stage
    tile_steps: int


def time_without(sections: Sequence[Section], steps: int, rows: int, threads: int) -> float:
    return steps * sum(section.step_time(rows, threads) for section in sections)


def quickest(sections: Sequence[Section], steps: int, batch: int, most_rows: int) -> PipelineCut:
    *first_stages, whole = accumulate(section.step_time(batch) for section in sections)

    def cut(count: int, first_stage: float) -> PipelineCut:
        quicker, slower = sorted((first_stage, whole - first_stage))
        # Only one stage has work at the first tile and at the last, so tiles should not be long.
        best_rows = batch * math.sqrt(steps * _TILE_MEETING / (quicker or 1))
        rows = min(round_up(math.ceil(best_rows), CPU.tile_rows), most_rows)
        tile_steps = max(rows // batch, 1)
        meetings = ceil_div(steps, tile_steps) * _TILE_MEETING
        return PipelineCut(steps * slower + tile_steps * quicker + meetings, count, tile_steps)

    return min(cut(count, time) for count, time in enumerate(first_stages, start=1))
