"""The weights and inputs that every contender is given."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.shapes import Shape

Array = NDArray[Any]


@dataclass(frozen=True)
class Problem:
    shape: Shape
    weights: dict[str, Array]  # under PyTorch's names
    x: Array
    states: tuple[Array, ...]  # h0, and c0 for an LSTM
    lengths: Array | None = None

    @classmethod
    def random(cls, shape: Shape) -> Self:
        """Weights as PyTorch initialises them, normal inputs and non-zero initial states."""
        rng = np.random.default_rng(0)
        descriptor, hidden = shape.descriptor, shape.hidden_size

        def uniform(bound: float, *size: int) -> Array:
            return (2 * rng.random(size, np.float32) - 1) * np.float32(bound)

        weights = {}
        for scan in descriptor.scans:
            columns = {"weight_ih": [scan.input_size], "weight_hh": [hidden]}
            for name in TORCH_TENSORS:
                size = len(descriptor.gates) * hidden, *columns.get(name, [])
                weights[torch_name(name, scan.layer, scan.direction)] = uniform(hidden**-0.5, *size)
        x = rng.standard_normal((shape.steps, shape.batch, shape.input_size), np.float32)
        states = tuple(
            uniform(0.5, len(descriptor.scans), shape.batch, hidden)
            for _ in range(2 if shape.kind == "lstm" else 1)
        )
        return cls(shape, weights, x, states)

    def output_gradient(self) -> Array:
        size = self.shape.steps, self.shape.batch, self.shape.descriptor.y_size
        return np.random.default_rng(1).standard_normal(size, np.float32)


TORCH_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def torch_name(tensor: str, layer: int, direction: int) -> str:
    return f"{tensor}_l{layer}" + ("_reverse" if direction else "")
