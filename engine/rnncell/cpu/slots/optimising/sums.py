"""Chooses the order in which long sums are added up."""

from dataclasses import replace

import numpy as np

from rnncell.cpu.slots.building.nodes import (
    ONE,
    ZERO,
    Computation,
    SlotFold,
    SlotNode,
    SlotProduct,
)

# A long fold becomes this many interleaved ones, which fill the lanes of any CPU and round less.
_PARTS = 16
_LONG = 64  # terms, where there are too few results to fill the lanes
_VERY_LONG = 512  # terms, however many results there are


def shape_sums(computation: Computation) -> Computation:
    nodes: list[SlotNode] = []
    slot_count = computation.slot_count
    for node in computation.nodes:
        if isinstance(node, SlotProduct):
            node = _in_memory_order(node)
        while isinstance(node, SlotFold) and _is_long(node):
            partial, node = _split(node, slot_count)
            slot_count += partial.out.size
            nodes.append(partial)
        nodes.append(node)
    return replace(computation, nodes=nodes, slot_count=slot_count)


def _is_long(fold: SlotFold) -> bool:
    _, terms, count = fold.operands.shape
    return bool(terms >= (_LONG if count < _PARTS else _VERY_LONG))


def _split(fold: SlotFold, first_slot: int) -> tuple[SlotFold, SlotFold]:
    """A fold into partial results, in new slots, and the fold of those."""
    arity, terms, count = fold.operands.shape
    parts = _PARTS * max(1, terms // (_PARTS * _VERY_LONG))
    padding = np.full((arity, -terms % parts, count), ZERO, np.int32)
    if fold.function == "multiply":
        padding[:] = ONE
    elif fold.function in ("maximum", "minimum"):
        padding[:] = fold.operands[:, -1:]
    dealt = np.concatenate([fold.operands, padding], axis=1).reshape(arity, -1, parts, count)
    operands = dealt.swapaxes(2, 3).reshape(arity, -1, count * parts)
    partials = np.arange(first_slot, first_slot + count * parts, dtype=np.int32)
    function = "add" if fold.function == "dot" else fold.function
    rest = SlotFold(function, partials.reshape(count, parts).T[None], fold.out)
    return SlotFold(fold.function, operands, partials), rest


def _in_memory_order(product: SlotProduct) -> SlotProduct:
    """Without the depth that is zero in all rows, and with the rest sorted by slot.

    The elements that come from one node then follow each other, so there are few segments.
    """
    is_zero = product.a == ZERO
    used = np.flatnonzero(~is_zero.all(axis=0))
    fullest_row = product.a[np.argmin(is_zero.sum(axis=1))]
    order = used[np.argsort(fullest_row[used], kind="stable")]
    if np.array_equal(order, np.arange(len(fullest_row))):
        return product
    return replace(product, a=product.a[:, order], weights=product.weights[order])
