"""What a program computes, before any layout is chosen.

Each node reads slots and fills new ones, its `out`. No slot is filled twice.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rnncell.cpu.slots.building.tensor import Slots

Float32s = NDArray[np.float32]

# The slots of the constants that every computation has.
ZERO = -1
ONE = -2


@dataclass(eq=False)
class SlotMap:
    """out[i] = function(*operands[:, i])"""

    function: str
    operands: Slots  # (arity, count)
    out: Slots  # (count,)

    @property
    def reads(self) -> Slots:
        return self.operands


@dataclass(eq=False)
class SlotFold:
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
class SlotProduct:
    """out = bias + a @ weights, summed in the order of the depth."""

    a: Slots  # (rows, depth)
    weights: Float32s  # (depth, columns)
    bias: Float32s  # (columns,)
    out: Slots  # (rows, columns)

    @property
    def reads(self) -> Slots:
        return self.a


@dataclass(eq=False)
class SlotPairProduct:
    """out = a @ b, for two run-time matrices."""

    a: Slots  # (rows, depth)
    b: Slots  # (depth, columns)
    out: Slots  # (rows, columns)

    @property
    def reads(self) -> Slots:
        return np.concatenate([self.a.ravel(), self.b.ravel()])


@dataclass(eq=False)
class SlotLookup:
    """out[i] = table[ids[i]]. An id outside the table gives NaN."""

    ids: Slots  # (count,)
    table: Float32s  # (entries, columns)
    out: Slots  # (count, columns)

    @property
    def reads(self) -> Slots:
        return self.ids


SlotNode = SlotMap | SlotFold | SlotProduct | SlotPairProduct | SlotLookup


@dataclass
class Computation:
    """Nodes in an order in which they can run. The constant in slot s is `constants[~s]`."""

    inputs: dict[str, Slots]
    outputs: dict[str, Slots]
    nodes: list[SlotNode]
    constants: Float32s
    slot_count: int

    def for_each_slot(self, fill: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """An array that any slot can index. Those of constants count from its end."""
        return np.full(self.slot_count + len(self.constants), fill, dtype)
