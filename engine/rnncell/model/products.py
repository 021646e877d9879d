"""The matrix products of a recurrent layer. Every device plans its kernels from these.

A scan first multiplies its input by `w`, which it can do for many steps at once. Each step then
takes one or two more products, and after each of them a part of the cell's equations.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.fields import DType
from rnncell.model.number_types import Floats

ProductName = Literal["input", "rnn", "lstm", "projection", "linear_gru", "gru_reset", "gru_update"]

# `reset_h` is a GRU's r * h, and `unprojected` is an LSTM's output before its projection.
Operand = Literal["x", "h", "reset_h", "unprojected"]


class Product(NamedTuple):
    """operand @ weight, over the columns of some of the weight's gates."""

    name: ProductName  # a device finds the equations that follow the product by this name
    operand: Operand
    weight: str  # without a scan's suffix
    gates: range
    depth: int  # the operand's width
    units: int  # the columns of one gate
    dtype: DType

    def matrix(self, plain: Mapping[str, Floats], scan: Scan) -> Floats:
        """This product's part of the scan's plain weights, as (depth, gates, units)."""
        by_gate = plain[self.weight + scan.suffix].reshape(self.depth, -1, self.units)
        return by_gate[:, self.gates.start : self.gates.stop]


def input_product(descriptor: Descriptor, scan: Scan) -> Product:
    return Product(
        name="input",
        operand="x",
        weight="w",
        gates=range(len(descriptor.gates)),
        depth=scan.input_size,
        units=descriptor.hidden_size,
        dtype=scan.input_dtype,
    )


def step_products(descriptor: Descriptor) -> tuple[Product, ...]:
    """The products that each step of every scan takes, in order."""
    recurrent = Product(
        name="linear_gru" if descriptor.kind == "gru" else descriptor.kind,
        operand="h",
        weight="r",
        gates=range(len(descriptor.gates)),
        depth=descriptor.state_size,
        units=descriptor.hidden_size,
        dtype=descriptor.dtype,
    )
    if descriptor.projection_size:
        projection = Product(
            name="projection",
            operand="unprojected",
            weight="wp",
            gates=range(1),
            depth=descriptor.hidden_size,
            units=descriptor.projection_size,
            dtype=descriptor.dtype,
        )
        return recurrent, projection
    if not descriptor.linear_before_reset:  # n multiplies r * h, so r must be known first
        reset = recurrent._replace(name="gru_reset", gates=range(2))
        update = recurrent._replace(name="gru_update", operand="reset_h", gates=range(2, 3))
        return reset, update
    return (recurrent,)


def scan_products(descriptor: Descriptor, scan: Scan) -> tuple[Product, ...]:
    """The product with the input, and then those of a step."""
    return input_product(descriptor, scan), *step_products(descriptor)


def gate_biases(descriptor: Descriptor, plain: Mapping[str, Floats], scan: Scan) -> Floats:
    """What is added to the product with the input, as (gates, units): `b` and `forget_bias`."""
    biases = plain["b" + scan.suffix].reshape(len(descriptor.gates), -1).copy()
    if descriptor.forget_bias:
        biases[descriptor.gates.index("f")] += np.float32(descriptor.forget_bias)
    return biases
