"""The part of a descriptor that is compiled into the GPU's kernels."""

from typing import NamedTuple, Self

from rnncell.model.descriptor import ActivationFunction, Descriptor
from rnncell.model.products import Product, ProductName, step_products


class PhaseShape(NamedTuple):
    """A phase is one of a step's products, and the equations that follow it."""

    name: ProductName
    units: int
    gates: int
    depth: int

    @classmethod
    def of(cls, product: Product) -> Self:
        return cls(product.name, product.units, len(product.gates), product.depth)

    @property
    def stride(self) -> int:
        """The floats from one column of the matrix to the next: whole 16-byte loads."""
        return ceil_div(self.depth, 4) * 4


class CellSpec(NamedTuple):
    """Cells with equal specs share their kernels, whatever their inputs, layers and formats."""

    kind: str
    hidden_size: int
    state_size: int
    gates: int
    phases: tuple[PhaseShape, ...]
    directions: int
    reverse: bool
    candidate_function: ActivationFunction
    gate_function: ActivationFunction
    clip: float | None
    peephole: bool
    attention: bool

    @classmethod
    def of(cls, descriptor: Descriptor) -> Self:
        return cls(
            kind=descriptor.kind,
            hidden_size=descriptor.hidden_size,
            state_size=descriptor.state_size,
            gates=len(descriptor.gates),
            phases=tuple(map(PhaseShape.of, step_products(descriptor))),
            directions=descriptor.directions,
            reverse=descriptor.scans[0].reverse,
            candidate_function=descriptor.candidate_function,
            gate_function=descriptor.gate_function,
            clip=descriptor.clip,
            peephole=descriptor.peephole,
            attention=descriptor.attention,
        )

    @property
    def constants(self) -> int:
        """How many numbers a unit has beside its matrices: its biases, then peepholes or b_x."""
        if self.peephole:
            return self.gates + 3
        if self.phases[0].name == "linear_gru":
            return self.gates + 1
        return self.gates


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
