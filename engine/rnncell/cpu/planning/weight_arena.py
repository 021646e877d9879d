"""The kernels' own form of the weights: gate order, padding, panels and number type."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.kernels.product.arithmetic import Arithmetic, arithmetic_for
from rnncell.cpu.kernels.product.gemm import head_bytes, line_bytes
from rnncell.cpu.planning.memory import (
    SLOTS,
    Address,
    Arena,
    Bytes,
    allocate,
    padded,
    vectors_of,
)
from rnncell.cpu.targets import LANES, PANEL, VECTOR_BYTES
from rnncell.model.number_types import FLOAT_TYPES, Floats

Plain = Mapping[str, Floats]
Source = Callable[[Plain], NDArray[Any]]

_PANEL_WIDTH = PANEL * LANES


@dataclass(frozen=True)
class Matrix:
    """(depth, gates, units) as panels of (lines, columns, group).

    The columns hold the gates of one vector of units side by side, then those of the next.
    """

    arithmetic: Arithmetic
    depth: int
    gates: int
    units: int
    address: int = 0

    @property
    def lines(self) -> int:
        return -(-self.depth // self.arithmetic.group)

    @property
    def blocks(self) -> int:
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
        return -(-self.columns // _PANEL_WIDTH)

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def bundle(self) -> int:
        """The fewest vectors of units whose columns fill whole panels."""
        return math.lcm(self.gates, PANEL) // self.gates

    def pack(self, values: Floats, memory: Bytes) -> None:
        group, head = self.arithmetic.group, head_bytes(self.arithmetic)
        panels = memory[: self.nbytes].reshape(self.panels, self.panel_bytes)
        values = values.reshape(self.depth, self.gates, self.units)
        codes: NDArray[Any]
        if self.arithmetic.scaled:
            codes, scales = _quantized(values)
            sums = codes.sum(axis=0, keepdims=True, dtype=np.int32)
            heads = panels[:, :head].view(np.float32).reshape(self.panels, 2, PANEL, LANES)
            self._place(np.concatenate([scales, sums]), heads)
        else:
            codes = values.astype(FLOAT_TYPES[self.arithmetic.dtype], copy=False)
        lines = panels[:, head:].view(codes.dtype).reshape(self.panels, -1, PANEL, LANES, group)
        lines[:, -1] = 0  # the depth may end inside the last group
        for member in range(min(group, self.depth)):
            self._place(codes[member::group], lines[..., member])

    def _place(self, values: NDArray[Any], panels: NDArray[Any]) -> None:
        """Copy (rows, gates, units) into (panels, rows, vector, lane), without a copy between."""
        blocks, vectors = _blocks(values), self.bundle * self.gates
        for vector in range(vectors):  # the pattern repeats with each bundle
            source = blocks[:, vector // self.gates :: self.bundle, vector % self.gates]
            target = panels[vector // PANEL :: vectors // PANEL, :, vector % PANEL].swapaxes(0, 1)
            target[: len(source), : source.shape[1]] = source


def _quantized(values: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Symmetric codes, and a scale for each output."""
    largest = np.abs(values).max(axis=0, keepdims=True)
    scales = np.maximum(largest / np.float32(127), np.finfo(np.float32).tiny)
    return np.rint(values / scales).astype(np.int8), scales


def pad(values: NDArray[Any]) -> NDArray[Any]:
    """Zeros after the last axis, up to a whole vector."""
    *others, width = values.shape
    if width % LANES == 0:
        return values
    result = np.empty_like(values, shape=(*others, padded(width)))  # np.pad might transpose
    result[..., :width], result[..., width:] = values, 0
    return result


def _blocks(values: NDArray[Any]) -> NDArray[Any]:
    """(..., gates, units) as (..., block, gates, lane)."""
    return pad(values).reshape(*values.shape[:-1], -1, LANES).swapaxes(-2, -3)


class Store:
    """Constants that are laid out once for a descriptor, and filled for each set of weights."""

    def __init__(self, slot: str) -> None:
        self.arena = Arena(SLOTS.index(slot))
        self._fills: dict[str, Callable[[Plain, Bytes], None]] = {}

    def matrix(
        self, name: str, dtype: str, source: Source, *, depth: int, units: int, gates: int = 1
    ) -> Matrix:
        shape = (arithmetic_for(dtype), depth, gates, units)
        matrix = Matrix(*shape, self.arena.reserve(name, Matrix(*shape).nbytes))
        self._fills[name] = lambda plain, memory: matrix.pack(source(plain), memory)
        return matrix

    def array(self, name: str, nbytes: int, source: Source) -> Address:
        def fill(plain: Plain, memory: Bytes) -> None:
            values = source(plain)
            memory[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values

        self._fills[name] = fill
        return self.arena.reserve(name, nbytes)

    def numbers(self, name: str, *values: float) -> Address:
        return self.array(name, 4 * len(values), lambda _: np.array(values, np.float32))

    def row(self, name: str, source: Source, units: int, gates: int = 1) -> Address:
        """One row in the order of a matrix's columns."""
        nbytes = gates * vectors_of(units) * VECTOR_BYTES
        return self.array(name, nbytes, lambda plain: _blocks(source(plain).reshape(gates, units)))

    def fill(self, plain: Plain) -> Bytes:
        memory = allocate(self.arena.nbytes)
        for name, offset, nbytes in self.arena.regions():
            self._fills[name](plain, memory[offset : offset + nbytes])
        return memory
