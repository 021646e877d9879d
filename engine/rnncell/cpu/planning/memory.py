"""Addresses before there is memory: a base, a region in it, and an offset.

A base is one of the arrays that a call is given, such as x, the weights or scratch.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.runtime.alignment import round_up
from rnncell.cpu.targets import CACHE_LINE
from rnncell.model.tensors import INPUT_GRADIENTS, INPUTS, OUTPUT_GRADIENTS, OUTPUTS

# The arrays of a call, in the order in which they are passed. Per-step activations follow.
BASES = (
    *("program", "pool", "scratch", "lengths"),  # as the runner has them
    *("workspace", "weights"),
    *(name for name in INPUTS if name != "lengths"),
    *OUTPUTS,
    *("transposed", *OUTPUT_GRADIENTS, *INPUT_GRADIENTS),
)


class Region(NamedTuple):
    """A named stretch of scratch or workspace. Offsets count from the first 64-byte boundary."""

    name: str
    offset: int
    nbytes: int


class Arena:
    """The regions of one base. Uses that share a name share a region, as large as the largest."""

    def __init__(self, base: int) -> None:
        self.base = base
        self._sizes: dict[str, int] = {}

    def reserve(self, name: str, nbytes: int) -> Address:
        self._sizes[name] = max(self._sizes.get(name, 0), round_up(nbytes, CACHE_LINE))
        return Address(0, self.base, name)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def regions(self, offset: int = 0) -> list[Region]:
        regions = []
        for name, nbytes in self._sizes.items():
            regions.append(Region(name, offset, nbytes))
            offset += nbytes
        return regions


class Address(int):
    """An offset from a region or, where there is none, from the start of a base."""

    base: int
    region: str | None

    def __new__(cls, offset: int, base: int, region: str | None = None) -> Address:
        address = super().__new__(cls, offset)
        address.base = base
        address.region = region
        return address

    def __add__(self, offset: int) -> Address:
        return Address(int(self) + offset, self.base, self.region)


class Code(int):
    """The address that a kernel will have once it is compiled."""

    kernel: Kernel

    def __new__(cls, kernel: Kernel) -> Code:
        code = super().__new__(cls)
        code.kernel = kernel
        return code


@dataclass(frozen=True)
class GradientSum:
    """Where a shard sums a weight's gradient: a strided view that splits its plain axes."""

    name: str
    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
