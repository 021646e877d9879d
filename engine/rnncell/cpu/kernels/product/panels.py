"""Weights as the product reads them: gate order, padding, panels and number type.

A *panel* holds the columns of one full tile, for the whole depth, so a tile reads straight through
it. A *line* is one step of a panel along the depth. A *strip* is the columns that belong to one
vector of units: a vector for each gate, side by side.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import CPU, LANES, PANEL
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.runtime.alignment import Bytes, ceil_div, padded, vectors_of
from rnncell.cpu.targets import Cpu
from rnncell.model.number_types import Floats


def head_bytes(arithmetic: Arithmetic, cpu: Cpu = CPU) -> int:
    """What comes before a panel's lines, such as each column's scale."""
    return arithmetic.head_rows * cpu.panel * cpu.lanes * 4


def line_bytes(arithmetic: Arithmetic, cpu: Cpu = CPU) -> int:
    return cpu.panel * cpu.lanes * arithmetic.group * arithmetic.itemsize


@dataclass(frozen=True)
class Matrix:
    """(depth, gates, units) as panels of (lines, columns, group). The columns go strip by strip."""

    arithmetic: Arithmetic
    depth: int
    gates: int
    units: int
    address: int = 0

    @property
    def lines(self) -> int:
        return ceil_div(self.depth, self.arithmetic.group)

    @property
    def strips(self) -> int:
        return vectors_of(self.units)

    @property
    def columns(self) -> int:
        return self.gates * padded(self.units)

    @property
    def cost(self) -> int:
        """What a row's product takes, in float32 multiply-adds."""
        return self.lines * self.columns

    @property
    def panel_bytes(self) -> int:
        return head_bytes(self.arithmetic) + self.lines * line_bytes(self.arithmetic)

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, PANEL * LANES)

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def bundle(self) -> int:
        """The fewest strips that fill whole panels. It is a power of two."""
        return math.lcm(self.gates, PANEL) // self.gates

    def pack(self, values: Floats, memory: Bytes) -> None:
        """Write these weights into the first `nbytes` of the memory."""
        group = self.arithmetic.group
        head = head_bytes(self.arithmetic)
        panels = memory[: self.nbytes].reshape(self.panels, self.panel_bytes)
        codes, head_rows = self.arithmetic.encode(
            values.reshape(self.depth, self.gates, self.units)
        )
        if head_rows:
            heads = panels[:, :head].view(np.float32).reshape(self.panels, -1, PANEL, LANES)
            self._place(np.stack(head_rows), heads)
        lines = panels[:, head:].view(codes.dtype).reshape(self.panels, -1, PANEL, LANES, group)
        lines[:, -1] = 0  # the depth may end inside the last group
        for member in range(min(group, self.depth)):
            self._place(codes[member::group], lines[..., member])

    def _place(self, values: NDArray[Any], panels: NDArray[Any]) -> None:
        """Copy (rows, gates, units) into (panels, rows, vector, lane), without a copy between."""
        strips = in_strips(values)
        vectors = self.bundle * self.gates
        for vector in range(vectors):  # the pattern repeats with each bundle
            strip, gate = divmod(vector, self.gates)
            panel, place = divmod(vector, PANEL)
            source = strips[:, strip :: self.bundle, gate]
            target = panels[panel :: vectors // PANEL, :, place].swapaxes(0, 1)
            target[: len(source), : source.shape[1]] = source


def pad(values: NDArray[Any]) -> NDArray[Any]:
    """Zeros after the last axis, up to a whole vector."""
    *others, width = values.shape
    if width % LANES == 0:
        return values
    result = np.empty_like(values, shape=(*others, padded(width)))  # np.pad might transpose
    result[..., :width] = values
    result[..., width:] = 0
    return result


def in_strips(values: NDArray[Any]) -> NDArray[Any]:
    """(..., gates, units) as (..., strip, gate, lane)."""
    return pad(values).reshape(*values.shape[:-1], -1, LANES).swapaxes(-2, -3)
