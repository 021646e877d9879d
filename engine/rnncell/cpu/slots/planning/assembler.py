"""Collects a form's instructions and weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.runtime.alignment import Bytes, allocate, round_up
from rnncell.cpu.slots.building.nodes import Float32s
from rnncell.cpu.slots.kernels.interpreter import OPCODES
from rnncell.cpu.targets import CACHE_LINE

_DISPATCH_CYCLES = 10


class Assembler:
    def __init__(self) -> None:
        self.cycles = 0.0  # an estimate of the time that the instructions take
        self.weight_bytes = 0
        self._instructions: list[tuple[int, bytes]] = []
        self._weights: dict[bytes, int] = {}  # the offset of each distinct array

    def add(self, operation: str, fields: tuple[Any, ...], cycles: float) -> None:
        """Append an instruction. Its fields are a record from `kernels.instructions`."""
        header = []
        tables = []
        size = 4 * len(fields)
        for field in fields:
            if isinstance(field, np.ndarray):
                header.append(size)
                tables.append(field.astype(np.int32).tobytes())
                size += len(tables[-1])
            else:
                header.append(field)
        encoded = b"".join([np.array(header, np.int32).tobytes(), *tables])
        self._instructions.append((OPCODES[operation], encoded))
        self.cycles += cycles + _DISPATCH_CYCLES

    def weights_at(self, values: Float32s) -> int:
        """The offset of these values in the weights. Equal arrays are kept once."""
        offset = self._weights.setdefault(values.tobytes(), self.weight_bytes)
        if offset == self.weight_bytes:
            self.weight_bytes += round_up(values.nbytes, CACHE_LINE)
        return offset

    def weights(self) -> Bytes:
        memory = allocate(self.weight_bytes)
        for values, offset in self._weights.items():
            memory[offset : offset + len(values)] = np.frombuffer(values, np.uint8)
        return memory

    def code(self) -> NDArray[np.int32]:
        """The count of instructions, each one's opcode and offset, and then the instructions."""
        directory = [len(self._instructions)]
        offset = 4 + 8 * len(self._instructions)
        for opcode, encoded in self._instructions:
            directory += [opcode, offset]
            offset += len(encoded)
        bodies = b"".join(encoded for _, encoded in self._instructions)
        return np.concatenate([np.array(directory, np.int32), np.frombuffer(bodies, np.int32)])
