"""The checks of a call's arguments, for every device. Kernels trust what has passed them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from rnncell.errors import TensorError
from rnncell.model.calls.shapes import ShapeFinder
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import (
    INPUTS,
    OUTPUTS,
    Shape,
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

    def for_tensor(self, descriptor: Descriptor, name: str) -> Convert:
        tensor = tensor_table(descriptor).get(name)
        if tensor is None:
            return _refuse_absent
        return self.floats if tensor.dtype == "float32" else self.integers


def _refuse_absent(name: str, _: object) -> NoReturn:
    raise TensorError(f"this cell takes no {name}")


class CallChecker:
    """Checks the tensors that come with an x of one shape."""

    def __init__(self, finder: ShapeFinder, converters: Converters, x_shape: Shape) -> None:
        self._finder = finder
        self._descriptor = finder.descriptor
        self._converters = converters
        self._required = [name for name in required_inputs(self._descriptor) if name != "x"]
        self._convert = {name: converters.for_tensor(self._descriptor, name) for name in INPUTS}
        self.steps, self.batch = finder.sizes(x_shape)
        table = tensor_table(self._descriptor)
        # Of the inputs and outputs that the cell has.
        self.shapes = {name: self.shape(name) for name in (*INPUTS, *OUTPUTS) if name in table}

    def shape(self, name: str) -> Shape:
        return self._finder.shape(name, self.steps, self.batch)

    def check_inputs(self, inputs: Tensors) -> None:
        """Convert the inputs beside x in place. Those that were not given must be left out."""
        for name, value in inputs.items():
            array = inputs[name] = self._convert[name](name, value)
            if array.shape != self.shapes[name]:
                self._check_shape(name, array.shape)
        for name in self._required:
            if name not in inputs:
                raise self._lack_of(name)

    def checked_gradients(self, given: Mapping[str, object]) -> Tensors:
        """The gradients of outputs, converted. Those that are None are left out."""
        gradients = {}
        for name, value in given.items():
            if value is not None:
                gradients[name] = self._converters.for_tensor(self._descriptor, name)(name, value)
                self._check_shape(name, gradients[name].shape)
        return gradients

    def _check_shape(self, name: str, found: Shape) -> None:
        expected = self.shape(name)
        if not fits(self._descriptor, name, found, expected):
            raise TensorError(f"{name} must have shape {expected}, got {found}")

    def _lack_of(self, name: str) -> TensorError:
        if name == "lengths":
            return TensorError(MASKS_ITS_PADDING)
        return TensorError(f"this cell needs {name}, of shape {self.shapes[name]}")


def fits(descriptor: Descriptor, name: str, found: Shape, expected: Shape) -> bool:
    """Whether an array of shape `found` will do for a tensor whose layout has shape `expected`."""
    if found == expected:
        return True
    return found == expected[:-1] and tensor_table(descriptor)[name].last_axis_is_optional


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
