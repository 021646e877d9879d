"""Puts nodes that do not depend on each other side by side, where the CPU can overlap them."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from rnncell.cpu.slots.building.nodes import Computation, SlotMap, SlotNode, SlotProduct

_SMALL = 256  # elements of a map that is worth joining with its like
_HEAVY = 2**18  # bytes of weights, of which a few overflow a core's cache


def order_by_level(computation: Computation) -> Computation:
    by_level: dict[int, list[SlotNode]] = defaultdict(list)
    for node, level in zip(computation.nodes, _levels(computation), strict=True):
        by_level[level].append(node)
    nodes = []
    goes_backwards = False
    for level in sorted(by_level):
        own = _joined(by_level[level])
        # Two directions take turns at going first, so that one finds its weights still cached.
        if sum(map(_is_heavy, own)) > 1:
            own = own[::-1] if goes_backwards else own
            goes_backwards = not goes_backwards
        nodes += own
    return replace(computation, nodes=nodes)


def _is_heavy(node: SlotNode) -> bool:
    return isinstance(node, SlotProduct) and node.weights.nbytes >= _HEAVY


def _levels(computation: Computation) -> list[int]:
    """A node comes just before its first reader, or as early as it can if it has none.

    Either way its memory is held for as short a time as can be.
    """
    ready_at = computation.for_each_slot(0)
    earliest = []
    for node in computation.nodes:
        earliest.append(int(ready_at[node.reads].max(initial=0)))
        ready_at[node.out] = earliest[-1] + 1

    never = len(computation.nodes)
    needed_at = computation.for_each_slot(never)
    levels = []
    for node, soonest in zip(computation.nodes[::-1], earliest[::-1], strict=True):
        first_reader = int(needed_at[node.out].min())
        levels.append(soonest if first_reader == never else first_reader - 1)
        reads = node.reads
        needed_at[reads] = np.minimum(needed_at[reads], levels[-1])
    return levels[::-1]


def _joined(nodes: list[SlotNode]) -> list[SlotNode]:
    """The nodes of one level, with small maps of the same function made one."""
    joined: list[SlotNode] = []
    alike: dict[str, list[SlotMap]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, SlotMap) and node.out.size <= _SMALL:
            alike[node.function].append(node)
        else:
            joined.append(node)
    for function, maps in alike.items():
        operands = np.concatenate([node.operands for node in maps], axis=1)
        joined.append(SlotMap(function, operands, np.concatenate([node.out for node in maps])))
    return joined
