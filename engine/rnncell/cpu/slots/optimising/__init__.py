"""Rewrites of a computation. They come before a form is chosen, so both forms get the same sums."""

from rnncell.cpu.slots.building.nodes import Computation
from rnncell.cpu.slots.optimising.fusing import fuse
from rnncell.cpu.slots.optimising.ordering import order_by_level
from rnncell.cpu.slots.optimising.pruning import prune
from rnncell.cpu.slots.optimising.sums import shape_sums


def optimise(computation: Computation) -> Computation:
    for rewrite in prune, fuse, shape_sums, order_by_level:
        computation = rewrite(computation)
    return computation
