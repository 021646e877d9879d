"""What a program computes, before any layout is chosen.

Each node reads slots and fills new ones, its `out`. No slot is filled twice.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.slots.building.tensor import Slots

Float32s = NDArray[np.float32]

ZERO = -1  # the slot of the constant 0


@dataclass(eq=False)
class MapNode:
    """out[i] = function(*operands[:, i])"""

    function: str
    operands: Slots  # (arity, count)
    out: Slots  # (count,)

    @property
    def reads(self) -> Slots:
        return self.operands


@dataclass(eq=False)
class FoldNode:
    """out[i] = operands[0, 0, i] combined with each later term of `operands[:, :, i]`, in order.

    The function is "add", "multiply", "maximum" or "minimum", and terms have one operand. Or it is
    "dot": terms have two, which are multiplied and added up.
    """

    function: str
    operands: Slots  # (1 or 2, terms, count)
    out: Slots  # (count,)

    @property
    def reads(self) -> Slots:
        return self.operands


@dataclass(eq=False)
class ProductNode:
    """out = bias + a @ weights, summed in the order of the depth."""

    a: Slots  # (rows, depth)
    weights: Float32s  # (depth, columns)
    bias: Float32s  # (columns,)
    out: Slots  # (rows, columns)

    @property
    def reads(self) -> Slots:
        return self.a


@dataclass(eq=False)
class LookupNode:
    """out[i] = table[ids[i]]. An id outside the table is a fault of that run."""

    ids: Slots  # (count,)
    table: Float32s  # (entries, columns)
    out: Slots  # (count, columns)
    label: str

    @property
    def reads(self) -> Slots:
        return self.ids


SlotNode = MapNode | FoldNode | ProductNode | LookupNode


@dataclass
class Computation:
    """Nodes in an order in which they can run. The constant in slot s is `constants[~s]`."""

    inputs: dict[str, Slots]
    outputs: dict[str, Slots]
    nodes: list[SlotNode]
    constants: Float32s
    slot_count: int
