"""Weights in the form that the kernels and cuBLAS read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnncell.cuda.machine import Array, Machine
from rnncell.cuda.phases import Product
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.number_types import FLOAT_TYPES, Floats
from rnncell.model.weights.native import Weights


class Layer(NamedTuple):
    """Each array has the directions on its first axis. A matrix is transposed, has a unit's gates
    side by side, and holds float32 values that are rounded to the cell's `dtype`.
    """

    w: Array
    matrices: tuple[Array, ...]  # one for each phase
    constants: Array
    input_size: int
    exact_input: bool  # whether the input's product is a float32 one


class Packed(NamedTuple):
    weights: Weights
    layers: list[Layer]


def pack(machine: Machine, weights: Weights) -> Packed:
    descriptor, layers = weights.descriptor, []
    for index in range(descriptor.num_layers):
        scans = [scan for scan in descriptor.scans if scan.layer == index]
        dtype = (None if index else descriptor.input_product_dtype) or descriptor.dtype
        tensors = zip(*(_tensors(descriptor, weights.plain, s, dtype) for s in scans), strict=True)
        w, constants, *matrices = (machine.keep(np.stack(each)) for each in tensors)
        layers.append(Layer(w, tuple(matrices), constants, scans[0].input_size, dtype == "float32"))
    return Packed(weights, layers)


def _tensors(
    descriptor: Descriptor, plain: Mapping[str, Floats], scan: Scan, input_dtype: str
) -> list[Floats]:
    size = descriptor.hidden_size
    own = {
        n: plain[n + scan.suffix]
        for n in ("w", "r", "b", "b_x", "p", "wp")
        if n + scan.suffix in plain
    }
    constants = np.concatenate([own[n] for n in ("b", "b_x", "p") if n in own]).reshape(-1, size)
    if descriptor.kind == "lstm":
        constants[descriptor.gates.index("f")] += descriptor.forget_bias
    parts = [own["r"]] if descriptor.linear_before_reset else np.hsplit(own["r"], [2 * size])
    matrices = [_transposed(part, size, descriptor.dtype) for part in parts]
    if descriptor.projection_size:
        matrices.append(_transposed(own["wp"], descriptor.projection_size, descriptor.dtype))
    return [_transposed(own["w"], size, input_dtype), constants.T.copy(), *matrices]


def _transposed(matrix: Floats, units: int, dtype: str) -> Floats:
    depth, columns = matrix.shape
    product = Product(units, columns // units, depth)
    packed = np.zeros((units, product.gates, product.stride), np.float32)
    packed[..., :depth] = matrix.astype(FLOAT_TYPES[dtype]).reshape(depth, -1, units).T
    return packed.reshape(columns, -1)
