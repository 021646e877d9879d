"""Drops the elements that no output depends on."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.slots.building.nodes import (
    Computation,
    SlotFold,
    SlotLookup,
    SlotMap,
    SlotNode,
    SlotPairProduct,
    SlotProduct,
)


def prune(computation: Computation) -> Computation:
    is_needed = computation.for_each_slot(False)
    for slots in computation.outputs.values():
        is_needed[slots] = True
    kept = []
    for node in reversed(computation.nodes):
        needed = is_needed[node.out]
        if needed.any():
            kept.append(node if needed.all() else _only(node, needed))
            is_needed[kept[-1].reads] = True
    return replace(computation, nodes=kept[::-1])


def _only(node: SlotNode, needed: NDArray[np.bool_]) -> SlotNode:
    if isinstance(node, SlotMap | SlotFold):
        return replace(node, operands=node.operands[..., needed], out=node.out[needed])
    rows = needed.any(axis=1)
    columns = needed.any(axis=0)
    out = node.out[rows][:, columns]
    match node:
        case SlotProduct():
            return SlotProduct(node.a[rows], node.weights[:, columns], node.bias[columns], out)
        case SlotPairProduct():
            return SlotPairProduct(node.a[rows], node.b[:, columns], out)
        case SlotLookup():
            return SlotLookup(node.ids[rows], node.table[:, columns], out)
