"""Weights in the form that the kernels and cuBLAS read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnncell.cuda.machines.base import Array, Machine
from rnncell.cuda.spec import PhaseShape
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.number_types import FLOAT_TYPES, Floats
from rnncell.model.products import Product, gate_biases, input_product, step_products
from rnncell.model.weights.native import Weights


class PackedLayer(NamedTuple):
    """Each array has the directions on its first axis."""

    scan: Scan  # of the first direction
    input_matrix: Array
    step_matrices: tuple[Array, ...]  # one for each phase
    constants: Array


class GpuWeights(NamedTuple):
    weights: Weights
    layers: list[PackedLayer]


def pack(machine: Machine, weights: Weights) -> GpuWeights:
    layers = range(weights.descriptor.num_layers)
    return GpuWeights(weights, [_pack_layer(machine, weights, layer) for layer in layers])


def _pack_layer(machine: Machine, weights: Weights, layer: int) -> PackedLayer:
    descriptor = weights.descriptor
    scans = [scan for scan in descriptor.scans if scan.layer == layer]

    def upload_matrices(product: Product) -> Array:
        return machine.keep(np.stack([_matrix(product, weights.plain, scan) for scan in scans]))

    constants = [_constants(descriptor, weights.plain, scan) for scan in scans]
    return PackedLayer(
        scan=scans[0],
        input_matrix=upload_matrices(input_product(descriptor, scans[0])),
        step_matrices=tuple(map(upload_matrices, step_products(descriptor))),
        constants=machine.keep(np.stack(constants)),
    )


def _matrix(product: Product, plain: Mapping[str, Floats], scan: Scan) -> Floats:
    """Transposed, with a unit's gates side by side. The float32 values are rounded to `dtype`."""
    shape = PhaseShape.of(product)
    packed = np.zeros((shape.units, shape.gates, shape.stride), np.float32)
    packed[..., : shape.depth] = product.matrix(plain, scan).astype(FLOAT_TYPES[product.dtype]).T
    return packed.reshape(shape.units * shape.gates, shape.stride)


def _constants(descriptor: Descriptor, plain: Mapping[str, Floats], scan: Scan) -> Floats:
    """(units, `CellSpec.constants`)."""
    rows = [gate_biases(descriptor, plain, scan)]
    for name in "b_x", "p":
        if name + scan.suffix in plain:
            rows.append(plain[name + scan.suffix].reshape(-1, descriptor.hidden_size))
    return np.concatenate(rows).T.copy()
