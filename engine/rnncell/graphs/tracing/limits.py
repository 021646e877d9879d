"""What tracing may spend before it gives up.

Work is counted, not timed, so that a model runs the same way on every machine.
"""

import math
from collections.abc import Iterable

from rnncell.errors import Error

MOST_STEPS = 50_000  # nodes run and operations made; each takes some tens of microseconds
ITEMS_PER_STEP = 16  # of a node's inputs, outputs, axes and the like, which Python loops over
MOST_COMPUTED = 2**24  # elements of the tensors that are computed at run time, all told
MOST_CONSTANT = 2**25  # elements of the constants that are worked out, all told
_PER_STORED_BYTE = 3  # elements allowed beyond that, since weights are cut, reordered and scaled
MOST_NESTING = 32  # of functions, branches and loops
OLDEST_OPSET = 7  # before it, broadcasting had other rules
NEWEST_OPSET = 29  # an operator that changes after this may mean something else


class NotTraceable(Error):
    """The graph cannot be a slot program. The message says why."""


class Allowance:
    """Each method is called before the work that it pays for."""

    def __init__(self, stored_bytes: int = 0) -> None:
        self._steps = MOST_STEPS
        self._computed = MOST_COMPUTED
        self._constant = MOST_CONSTANT + _PER_STORED_BYTE * stored_bytes

    def step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise NotTraceable(f"written out, the graph has over {MOST_STEPS:,} operations")

    def allocate(self, shape: Iterable[int], *, is_constant: bool) -> None:
        sizes = [int(size) for size in shape]
        if min(sizes, default=0) < 0:
            raise NotTraceable(f"it would have the shape {tuple(sizes)}")
        # An empty axis counts as 1: the others may still be looped over.
        self.pay(math.prod(size or 1 for size in sizes), is_constant=is_constant)

    def pay(self, count: int, *, is_constant: bool) -> None:
        if is_constant:
            self._constant -= count
        else:
            self._computed -= count
        if min(self._constant, self._computed) < 0:
            what = "constants" if is_constant else "tensors"
            raise NotTraceable(
                f"with {count:,} more elements, the graph's {what} are too large for a slot program"
            )
