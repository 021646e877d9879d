"""The memory of a network's packed weights and constants."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import VECTOR_BYTES
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.panels import Matrix, in_strips
from rnncell.cpu.planning.memory import BASES, Address, Arena
from rnncell.cpu.planning.packing import transposing
from rnncell.cpu.runtime.alignment import Bytes, allocate_for_weights, vectors_of
from rnncell.model.number_types import Floats

Plain = Mapping[str, Floats]  # a set of weights by name, in no layout
Source = Callable[[Plain], NDArray[Any]]  # gives a region's values


class WeightArena(Arena):
    """Regions that are laid out once for a descriptor, and filled for each set of weights."""

    def __init__(self, base: str) -> None:
        super().__init__(BASES.index(base))
        self._fills: dict[str, Callable[[Plain, Bytes], None]] = {}

    def matrix(
        self, name: str, dtype: str, source: Source, *, depth: int, units: int, gates: int = 1
    ) -> Matrix:
        matrix = Matrix(arithmetic_for(dtype), depth, gates, units)
        self._fills[name] = lambda plain, memory: transposing.pack(matrix, source(plain), memory)
        return replace(matrix, address=self.reserve(name, matrix.nbytes))

    def array(self, name: str, nbytes: int, source: Source) -> Address:
        def fill(plain: Plain, memory: Bytes) -> None:
            values = source(plain)
            memory[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values

        self._fills[name] = fill
        return self.reserve(name, nbytes)

    def numbers(self, name: str, *values: float) -> Address:
        return self.array(name, 4 * len(values), lambda _: np.array(values, np.float32))

    def row(self, name: str, source: Source, units: int, gates: int = 1) -> Address:
        """One row in the order of a matrix's columns."""
        nbytes = gates * vectors_of(units) * VECTOR_BYTES
        return self.array(name, nbytes, lambda w: in_strips(source(w).reshape(gates, units)))

    def fill(self, plain: Plain) -> Bytes:
        memory = allocate_for_weights(self.nbytes)
        for name, offset, nbytes in self.regions():
            self._fills[name](plain, memory[offset : offset + nbytes])
        return memory
