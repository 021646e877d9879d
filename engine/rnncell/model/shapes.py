"""The shapes of one call's tensors, worked out from the shape of x, and the checks against them."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout
from rnncell.model.number_types import Floats, as_float32, as_indices

Shape = tuple[int, ...]

_MAX_SIZE = 2**31 - 1  # a row's length and its number share one word


class Shapes:
    """Layouts by batch size. Those of one batch differ only in the length of the time axis."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self._layout = lru_cache(1024)(lambda name, batch: layout(descriptor, name, 0, batch))

    def of(self, name: str, steps: int, batch: int) -> Shape:
        form = self._layout(name, batch)
        pairs = zip(form.axes, form.shape, strict=True)
        return tuple(steps if axis == "T" else size for axis, size in pairs)

    def sizes(self, x_shape: Shape) -> tuple[int, int]:
        """The steps and the batch of a valid x."""
        form = self._layout("x", 0)
        named = dict(zip(form.axes, x_shape, strict=False))
        if len(x_shape) == len(form.axes):
            steps = named["T"]
            batch = named["N"] if "N" in named else named["Nb"] * named["bn"]
            _check_sizes(self.descriptor, steps, batch)
            expected: object = self.of("x", steps, batch)
            if x_shape == expected:
                return steps, batch
        else:
            pairs = zip(form.axes, form.shape, strict=True)
            sizes = (axis if axis in ("T", "N", "Nb", "bn") else size for axis, size in pairs)
            expected = f"({', '.join(map(str, sizes))})"
        axes = ", ".join(form.axes)
        raise TensorError(f"x must have shape {expected}, with axes ({axes}), got {x_shape}")


def call_sizes(descriptor: Descriptor, steps: int | None, batch: int | None) -> tuple[int, int]:
    """The sizes that a query or a binding names, or else the descriptor's limits."""
    if (steps is None and not descriptor.max_steps) or (batch is None and not descriptor.max_batch):
        raise TensorError(
            "pass the batch and the steps (a binding's max_steps), or give the descriptor "
            "max_batch and max_steps"
        )
    steps, batch = layout(descriptor, "y", steps, batch).plain_shape[:2]
    _check_sizes(descriptor, steps, batch)
    return steps, batch


def _check_sizes(descriptor: Descriptor, steps: int, batch: int) -> None:
    limits = {"steps": (steps, descriptor.max_steps), "batch": (batch, descriptor.max_batch)}
    for name, (size, limit) in limits.items():
        if size > (limit or _MAX_SIZE):
            raise TensorError(f"{name} is {size}, but max_{name} is {limit or _MAX_SIZE}")


def floats(
    name: str,
    value: object,
    shape: Shape | None,
    convert: Callable[[str, object], Floats] = as_float32,
) -> Floats:
    """`shape` is None for a tensor that the cell does not have."""
    if shape is None:
        raise TensorError(f"this cell takes no {name}")
    array = convert(name, value)
    if array.shape != shape and (name != "attention" or array.shape != shape[:-1]):
        raise TensorError(f"{name} must have shape {shape}, got {array.shape}")
    return array


def row_lengths(value: object, batch: int) -> NDArray[np.int64]:
    """The runner checks their range."""
    lengths = as_indices("lengths", value)
    if lengths.shape != (batch,):
        raise TensorError(f"lengths must have shape {(batch,)}, got {lengths.shape}")
    return lengths


def check_lengths(lengths: NDArray[np.int64], steps: int) -> None:
    if wrong := lengths[(lengths < 0) | (lengths > steps)][:8].tolist():
        raise TensorError(f"lengths must be from 0 to the {steps} steps of x, got {wrong}")
