"""Checks a call's inputs, and adds those that it may leave out."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from rnncell.errors import TensorError
from rnncell.graphs.description import fits, shown
from rnncell.model.number_types import as_array, converted
from rnncell.model.signature import Array, Signature

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
Feeds = dict[str, Array]  # every input of the graph, in the file's types
Run = Callable[[Feeds, Sequence[str]], list[Array]]  # gives the named outputs, in that order


class InputChecker:
    """`state_shapes` gives the shapes of the states that are left out, from those given."""

    def __init__(
        self, signature: Signature, constants: Feeds, state_shapes: Callable[[Shapes], Shapes]
    ) -> None:
        self._signature = signature
        self._constants = constants
        self._state_shapes = state_shapes
        self._dtypes = {name: np.dtype(spec.dtype) for name, spec in signature.inputs.items()}
        self._missing_states = lru_cache(256)(self._check_shapes)

    def feeds(self, inputs: Mapping[str, object]) -> Feeds:
        feeds = self._arrays(inputs)
        shapes = tuple([(name, array.shape) for name, array in feeds.items()])
        for name, shape in self._missing_states(shapes).items():
            feeds[name] = np.zeros(shape, self._dtypes[name])
        return self._constants | feeds

    def many_feeds(self, inputs: Mapping[str, object]) -> tuple[int, Feeds]:
        """The number of runs, and feeds with a first axis of that size."""
        feeds = self._arrays(inputs)
        self._signature.check_inputs(feeds)
        counts = {array.shape[:1] for array in feeds.values()}
        if len(counts) != 1 or () in counts:
            got = ", ".join(f"{name!r:.80} {array.shape}" for name, array in feeds.items())
            raise TensorError(f"every input needs the same first axis, of the runs; got {got}")
        [(runs,)] = counts
        shapes = tuple([(name, array.shape[1:]) for name, array in feeds.items()])
        for name, shape in self._missing_states(shapes).items():
            feeds[name] = np.zeros((runs, *shape), self._dtypes[name])
        for name, value in self._constants.items():
            if name not in feeds:
                feeds[name] = np.broadcast_to(value, (runs, *value.shape))
        return runs, feeds

    def with_states(self, shapes: Shapes) -> dict[str, Shape]:
        """A call's shapes, checked, and those of the states that it leaves out."""
        given = {name: tuple(shape) for name, shape in shapes.items()}
        return given | self._missing_states(tuple(given.items()))

    def _arrays(self, inputs: Mapping[str, object]) -> Feeds:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise TensorError(f"inputs must map names to tensors, got {type(inputs).__name__}")
        arrays = {}
        for name, value in inputs.items():
            dtype = self._dtypes.get(name)
            if dtype is None:
                raise self._signature.refusal_of(name, self._dtypes)
            if type(value) is np.ndarray and value.dtype == dtype:
                arrays[name] = value
            else:
                arrays[name] = as_type(name, value, dtype)
        return arrays

    def _check_shapes(self, given: tuple[tuple[str, Shape], ...]) -> dict[str, Shape]:
        shapes = dict(given)
        self._signature.check_inputs(shapes)
        for name, shape in given:
            expected = self._signature.inputs[name].shape
            is_scalar = expected == () and shape == (1,)  # as ONNX Runtime allows
            if not is_scalar and not fits(expected, shape):
                raise TensorError(
                    f"{name!r:.260} must have shape {shown(expected)}, got {shown(shape)}"
                )
        main = self._signature.main_input
        if 0 in shapes.get(main, ()):  # on which several of ONNX Runtime's operators crash
            raise TensorError(f"{main!r:.260} is empty: its shape is {shown(shapes[main])}")
        return dict(self._state_shapes(shapes))


def as_type(name: str, value: object, dtype: np.dtype[Any]) -> Array:
    """Real numbers may be rounded to `dtype`. Integers and booleans must keep their values."""
    label = f"{name!r:.260}"
    array = as_array(label, value)
    if dtype.kind == "f":
        if array.dtype.kind == "b" or not np.can_cast(array.dtype, np.float32, "same_kind"):
            raise TensorError(f"{label} must hold real numbers, got {array.dtype.name}")
        return converted(array, dtype)
    wanted = "booleans" if dtype.kind == "b" else "integers"
    if array.dtype.kind not in "biu" and array.size:  # numpy takes an empty list for floats
        raise TensorError(f"{label} must hold {wanted}, got {array.dtype.name}")
    result = array.astype(dtype, order="C")
    if not np.array_equal(result, array):
        raise TensorError(f"{label} holds values that do not fit {dtype.name}")
    return result
