"""Whether a chain is worth cutting into two legs, and where. See `kernels/relay.py`.

Times are estimates, in float32 multiply-adds.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from rnncell.cpu.planning.memory import round_up
from rnncell.cpu.targets import CPU

_STEP_MEETING = 60_000  # what threads lose at each step if they divide its units
_RUN_MEETING = 150_000  # what the legs lose at each run
_DIVIDED = 1.3  # what a product's sums cost if several cores make them and one needs them


class Piece(NamedTuple):
    """A stretch of a chain, after which another thread could take over."""

    work: int  # of one row at one step
    is_recurrence: bool = False

    def step_time(self, rows: int, threads: int = 1) -> float:
        if not self.is_recurrence:
            return rows * self.work * min(1, _DIVIDED / threads)
        alone = (rows + 1) * self.work  # it waits for its weights, and for the step before
        return min(alone, alone / threads + _STEP_MEETING)


class Relay(NamedTuple):
    time: float
    handover: int  # how many pieces the first leg has
    run_steps: int


def time_without(pieces: Sequence[Piece], steps: int, rows: int, threads: int) -> float:
    return steps * sum(piece.step_time(rows, threads) for piece in pieces)


def quickest(pieces: Sequence[Piece], steps: int, batch: int, most_rows: int) -> Relay:
    *firsts, whole = accumulate(piece.step_time(batch) for piece in pieces)

    def cut(handover: int, first: float) -> Relay:
        short, long = sorted((first, whole - first))
        # Only one leg has work at the first run and at the last, so runs should not be long.
        best_rows = batch * math.sqrt(steps * _RUN_MEETING / (short or 1))
        run_steps = min(round_up(math.ceil(best_rows), CPU.tile_rows), most_rows) // batch or 1
        time = steps * long + run_steps * short + -(-steps // run_steps) * _RUN_MEETING
        return Relay(time, handover, run_steps)

    return min(cut(handover, first) for handover, first in enumerate(firsts, 1))
