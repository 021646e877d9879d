"""The checks of a call's arguments, for every device. Kernels trust what has passed them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from rnncell.errors import TensorError
from rnncell.model.calls.shapes import ShapeFinder
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import (
    INPUTS,
    OUTPUTS,
    Shape,
    Tensor,
    all_step_tensors,
    required_inputs,
    tensor_table,
)

MASKS_ITS_PADDING = (
    "this model masks its padding, so give lengths: the number of real steps in each sequence"
)

Tensors = dict[str, Any]  # by their names in the cell's table
Convert = Callable[[str, object], Any]


class Converters(NamedTuple):
    """How a device turns a caller's value into a contiguous array that it can read."""

    floats: Convert
    integers: Convert

    def of(self, tensor: Tensor) -> Convert:
        return self.floats if tensor.dtype == "float32" else self.integers


class CallChecker:
    """Checks the tensors that come with an x of one shape."""

    def __init__(self, finder: ShapeFinder, converters: Converters, x_shape: Shape) -> None:
        self._finder = finder
        self._converters = converters
        self._table = tensor_table(finder.descriptor)
        self.steps, self.batch = finder.sizes(x_shape)
        self.required = [name for name in required_inputs(finder.descriptor) if name != "x"]
        # Of the inputs and outputs that the cell has.
        self.shapes = {n: self.shape(n) for n in (*INPUTS, *OUTPUTS) if n in self._table}
        # The shape and the type in which an input needs no conversion.
        self._ready_forms: dict[str, tuple[object, object]] = dict.fromkeys(INPUTS, (None, None))
        for name in self.shapes.keys() & INPUTS:
            self._ready_forms[name] = self.shapes[name], self.dtype(name)

    def shape(self, name: str) -> Shape:
        return self._finder.shape(name, self.steps, self.batch)

    def dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype(self._table[name].dtype)

    def check_inputs(self, inputs: Tensors) -> None:
        """Convert the inputs beside x in place. Those that were not given must be left out."""
        for name in inputs:
            value = inputs[name]
            shape, dtype = self._ready_forms[name]
            # Most callers pass what the kernels read, and a small step takes only a few µs.
            if not (
                type(value) is ndarray
                and value.dtype is dtype
                and value.shape == shape
                and value.flags.carray
            ):
                inputs[name] = self._converted(name, value)
        if self.required:
            self._check_required(inputs)

    def checked_gradients(self, given: Mapping[str, object]) -> Tensors:
        """The gradients of outputs, converted. Those that are None are left out."""
        return {name: self._converted(name, v) for name, v in given.items() if v is not None}

    def _converted(self, name: str, value: object) -> Any:
        if name not in self._table:
            raise TensorError(f"this cell takes no {name}")
        array = self._converters.of(self._table[name])(name, value)
        expected = self.shapes.get(name) or self.shape(name)
        if array.shape != expected and not fits(self._table[name], array.shape, expected):
            raise TensorError(f"{name} must have shape {expected}, got {array.shape}")
        return array

    def _check_required(self, inputs: Tensors) -> None:
        for name in self.required:
            if name in inputs:
                continue
            if name == "lengths":
                raise TensorError(MASKS_ITS_PADDING)
            raise TensorError(f"this cell needs {name}, of shape {self.shapes[name]}")


def fits(tensor: Tensor, found: Shape, expected: Shape) -> bool:
    """Whether an array of shape `found` will do for a tensor whose layout has shape `expected`."""
    if found == expected:
        return True
    return found == expected[:-1] and tensor.last_axis_is_optional


def check_lengths(lengths: NDArray[np.int64], steps: int) -> None:
    """The CPU's compiled code finds a wrong length faster, and calls this only for the message."""
    wrong = lengths[(lengths < 0) | (lengths > steps)][:8].tolist()
    if wrong:
        raise TensorError(f"lengths must be from 0 to the {steps} steps of x, got {wrong}")


def gate_names(descriptor: Descriptor, gates: object) -> tuple[str, ...]:
    """The per-step activations that forward's `gates` asks for."""
    known = all_step_tensors(descriptor)
    if not isinstance(gates, Iterable):
        return known if gates else ()
    names = [gates] if isinstance(gates, str) else list(gates)
    if not all(name in known for name in names):
        raise TensorError(
            f"gates must be a bool, or a list of {', '.join(known):.600}; got {names!r:.80}"
        )
    return tuple(names)
