"""Joins a node with the one that it reads, where nothing else reads that one."""

from dataclasses import replace

import numpy as np

from rnncell.cpu.slots.building.nodes import (
    Computation,
    Float32s,
    SlotFold,
    SlotMap,
    SlotNode,
    SlotProduct,
)
from rnncell.cpu.slots.building.tensor import Slots
from rnncell.cpu.slots.kernels.functions import FUSED

_COMMUTING = ("add", "multiply", "multiply_add")  # in their first two operands
_NO_NODE = -1


def fuse(computation: Computation) -> Computation:
    fuser = _Fuser(computation)
    for node in computation.nodes:
        fuser.add(node)
    return replace(computation, nodes=list(fuser.nodes.values()))


class _Fuser:
    def __init__(self, computation: Computation) -> None:
        self.nodes: dict[int, SlotNode] = {}  # in an order in which they can run
        self._count = 0
        self._constants = computation.constants
        self._producer = computation.for_each_slot(_NO_NODE)
        self._position = computation.for_each_slot(0)  # in its producer's flattened `out`
        self._readers = computation.for_each_slot(0)
        for slots in [*(node.reads for node in computation.nodes), *computation.outputs.values()]:
            np.add.at(self._readers, slots.ravel(), 1)

    def add(self, node: SlotNode) -> None:
        if isinstance(node, SlotMap):
            if self._fold_into_products(node):
                return
            node = self._with_inner_map(node)
        elif isinstance(node, SlotFold) and node.function == "add":
            node = self._as_dot(node)
        self._put(self._count, node)
        self._count += 1

    def _put(self, number: int, node: SlotNode) -> None:
        self.nodes[number] = node
        self._producer[node.out] = number
        self._position[node.out.ravel()] = np.arange(node.out.size)

    def _sole_sources(self, slots: Slots) -> list[int]:
        """The nodes that fill just these slots, if the slots are read only here. Else none."""
        if (self._readers[slots] != 1).any():
            return []
        numbers: list[int] = np.unique(self._producer[slots]).tolist()
        if _NO_NODE in numbers or sum(self.nodes[n].out.size for n in numbers) != slots.size:
            return []
        return numbers

    def _sole_map(self, slots: Slots) -> tuple[int, SlotMap] | None:
        numbers = self._sole_sources(slots)
        node = self.nodes[numbers[0]] if len(numbers) == 1 else None
        return (numbers[0], node) if isinstance(node, SlotMap) else None

    def _with_inner_map(self, node: SlotMap) -> SlotMap:
        for side in range(2 if node.function in _COMMUTING else 1):
            slots = node.operands[side]
            found = self._sole_map(slots)
            if found is None or (node.function, found[1].function) not in FUSED:
                continue
            number, inner = found
            del self.nodes[number]
            others = np.delete(node.operands, side, axis=0)
            operands = np.concatenate([inner.operands[:, self._position[slots]], others])
            return SlotMap(FUSED[node.function, inner.function], operands, node.out)
        return node

    def _as_dot(self, node: SlotFold) -> SlotFold:
        """A sum of products."""
        terms = node.operands[0]
        found = self._sole_map(terms)
        if found is None or found[1].function != "multiply":
            return node
        number, inner = found
        del self.nodes[number]
        return SlotFold("dot", inner.operands[:, self._position[terms]], node.out)

    def _as_affine(self, node: SlotMap) -> tuple[Slots, Float32s, Float32s] | None:
        """(x, scale, shift), if the map is x * scale + shift with known scale and shift."""
        if node.function not in ("add", "subtract", "multiply", "multiply_add"):
            return None
        operands = list(node.operands)
        if node.function in _COMMUTING and operands[0].max() < 0:
            operands[:2] = operands[1], operands[0]
        x, *others = operands
        if any(slots.max() >= 0 for slots in others):
            return None
        known = [self._constants[~slots] for slots in others]
        ones = np.ones(len(x), np.float32)
        match node.function:
            case "add":
                return x, ones, known[0]
            case "subtract":
                return x, ones, -known[0]
            case "multiply":
                return x, known[0], ones * 0
        return x, known[0], known[1]

    def _fold_into_products(self, node: SlotMap) -> bool:
        """Move a scale and a shift for each column, such as a batch norm's, into the weights."""
        affine = self._as_affine(node)
        if affine is None:
            return False
        x, scale, shift = affine
        order = np.lexsort((self._position[x], self._producer[x]))  # as the products hold them
        folded = {}
        for number in self._sole_sources(x):
            product = self.nodes[number]
            if not isinstance(product, SlotProduct):
                return False
            elements = order[: product.out.size].reshape(product.out.shape)
            order = order[product.out.size :]
            scaled = _scaled(product, scale[elements], shift[elements])
            if scaled is None:
                return False
            folded[number] = replace(scaled, out=node.out[elements])
        for number, product in folded.items():
            self._put(number, product)
        return bool(folded)


@np.errstate(all="ignore")
def _scaled(product: SlotProduct, scale: Float32s, shift: Float32s) -> SlotProduct | None:
    """None if the rows differ in scale or shift, or if the results would not be finite."""
    if (scale != scale[0]).any() or (shift != shift[0]).any():
        return None
    weights = product.weights if (scale == 1).all() else product.weights * scale[0]
    bias = product.bias * scale[0] + shift[0]
    if not (np.isfinite(weights).all() and np.isfinite(bias).all()):
        return None
    return replace(product, weights=weights, bias=bias)
