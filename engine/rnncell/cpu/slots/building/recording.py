"""The nodes and slots of a computation while it is being built, and the limits on them."""

import math
from collections.abc import Sequence

import numpy as np

from rnncell.cpu.slots.building.nodes import ONE, ZERO, Float32s, SlotFold, SlotNode
from rnncell.cpu.slots.building.tensor import Slots
from rnncell.errors import UnsupportedError

# Past these, planning would take seconds and a program would not stay in the caches.
MAX_ELEMENTS = 8_000_000  # read and written by all nodes together
MAX_WEIGHTS = 32_000_000  # each counted as often as it is used
MAX_CONSTANTS = 250_000  # distinct values other than weights
MAX_NODES = 6_000

_WIDEST_VECTOR = 16  # a row of weights is padded to whole vectors
_BITS_OF_ONE = 0x3F800000


class ProgramTooLargeError(UnsupportedError):
    """The computation is past the limits of a slot program."""


class Recording:
    def __init__(self) -> None:
        self.nodes: list[SlotNode] = []
        self.slot_count = 0
        self._constants = {0: ZERO, _BITS_OF_ONE: ONE}  # slots, by the bits of their values
        self._constant_values = np.empty(0, np.float32)
        self._elements = 0
        self._weights = 0

    def new_slots(self, shape: Sequence[int]) -> Slots:
        first = self.slot_count
        self.slot_count += math.prod(shape)
        return np.arange(first, self.slot_count, dtype=np.int32).reshape(shape)

    def constant_slots(self, values: Float32s) -> Slots:
        distinct, places = np.unique(values.view(np.int32), return_inverse=True)
        known = self._constants
        if max(len(known), len(distinct)) > MAX_CONSTANTS:
            raise ProgramTooLargeError(f"it has more than {MAX_CONSTANTS:,} distinct constants")
        slots = [known.setdefault(bits, ~len(known)) for bits in distinct.tolist()]
        return np.array(slots, np.int32)[places].reshape(values.shape)

    def constant_values(self) -> Float32s:
        """The constant in slot s is at index ~s."""
        if len(self._constant_values) < len(self._constants):
            self._constant_values = np.fromiter(self._constants, np.int32).view(np.float32)
        return self._constant_values

    def add(self, node: SlotNode) -> None:
        if len(self.nodes) >= MAX_NODES:
            raise ProgramTooLargeError(f"it takes more than {MAX_NODES:,} operations")
        if node.out.size:
            self.nodes.append(node)

    def add_fold(self, function: str, operands: Slots) -> Slots:
        out = self.new_slots(operands.shape[2:])
        self.add(SlotFold(function, operands, out))
        return out

    def spend(self, elements: int) -> None:
        """Count elements against the limit. Call it before they are allocated."""
        self._elements += elements
        if self._elements > MAX_ELEMENTS:
            raise ProgramTooLargeError(f"its operations touch more than {MAX_ELEMENTS:,} elements")

    def spend_weights(self, rows: int, columns: int) -> None:
        self._weights += rows * max(columns, _WIDEST_VECTOR)
        if self._weights > MAX_WEIGHTS:
            raise ProgramTooLargeError(f"its operations read more than {MAX_WEIGHTS:,} weights")
