"""Between a caller's tensors and the loop's, which are (steps, rows, ...)."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from rnncell.errors import TensorError
from rnncell.graphs.description import shown
from rnncell.graphs.streaming.signature import GraphStreamSignature
from rnncell.model.calls.signatures import CellStreamSignature, stream_descriptor
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout, sizes_of
from rnncell.model.signature import Array, Model, Signature, TensorSpec

Shape = tuple[int, ...]

LENGTHS = "lengths"


class AxisOrder:
    """Of steps (T), rows (N) and columns (C). Without N there is one row, and ids have no C."""

    def __init__(self, axes: str) -> None:
        self.axes = axes

    def from_time_major(self, array: Array) -> Array:
        present = "TNC"[: array.ndim]
        if "N" not in self.axes:
            array = array[:, 0]
            present = present.replace("N", "")
        order = [present.index(axis) for axis in self.axes if axis in present]
        return np.ascontiguousarray(array.transpose(order))

    def to_time_major(self, array: Array) -> Array:
        array = array.transpose([self.axes.index(axis) for axis in "TNC" if axis in self.axes])
        return array if "N" in self.axes else array[:, None]

    def shape(self, steps: int, rows: int, columns: int) -> Shape:
        sizes = {"T": steps, "N": rows, "C": columns}
        return tuple(sizes[axis] for axis in self.axes)


ONE_STREAM = AxisOrder("TC")


class PromptFormat(ABC):
    """How a model's `run` takes a batch of sequences."""

    signature: Signature  # its inputs are those of a prompt
    order: AxisOrder  # of `known` and of the result

    @abstractmethod
    def sizes(self, x_shape: Shape) -> tuple[int, int]:
        """The prompt's steps and rows. Refuses other axes than the model's."""

    @abstractmethod
    def frames(self, x: Array) -> Array:
        """As (steps, rows, *frame)."""

    @abstractmethod
    def state_rows(self, name: str, state: Array, rows: int) -> Array:
        """With the rows first."""

    def result(self, out: Array) -> Array:
        return self.order.from_time_major(out)


def prompt_format(model: Model) -> PromptFormat:
    streams = model.stream_signature
    if isinstance(streams, CellStreamSignature):
        return CellPromptFormat(model.signature, streams)
    assert isinstance(streams, GraphStreamSignature)
    return GraphPromptFormat(model.signature, streams)


class CellPromptFormat(PromptFormat):
    def __init__(self, signature: Signature, streams: CellStreamSignature) -> None:
        self.signature = signature
        self._descriptor = streams.descriptor
        self._axes = streams.axes["x"]
        self.order = AxisOrder("NTC" if self._descriptor.activation_format == "ntc" else "TNC")

    def sizes(self, x_shape: Shape) -> tuple[int, int]:
        if len(x_shape) != len(self._axes):
            raise TensorError(f"x must have axes ({', '.join(self._axes)}), got shape {x_shape}")
        return sizes_of(self._axes, x_shape)

    def frames(self, x: Array) -> Array:
        return layout(self._descriptor, "x", *self.sizes(x.shape)).unpack(x)

    def state_rows(self, name: str, state: Array, rows: int) -> Array:
        return layout(self._descriptor, name, 1, rows).unpack(state).swapaxes(0, 1)

    def result(self, out: Array) -> Array:
        if self._descriptor.activation_format in ("tnc", "ntc") or out.ndim == 2:
            return super().result(out)
        return layout(_unpooled(self._descriptor), "out", *out.shape[:2]).pack(out)


@lru_cache(maxsize=1024)
def _unpooled(descriptor: Descriptor) -> Descriptor:
    """The cell whose output has every step, however many there are."""
    layers = stream_descriptor(descriptor).output_layers
    return descriptor.replace(output_layers=layers, max_steps=None)


class GraphPromptFormat(PromptFormat):
    """A result has its steps and rows where x has them, or its steps first."""

    def __init__(self, signature: Signature, streams: GraphStreamSignature) -> None:
        self._streams = streams
        self._name = streams.frames.main_input
        self._x = streams.description.inputs[self._name]
        self._frame = streams.frames.inputs[self._name]
        self._batch_axis = self._find_batch_axis(signature.inputs[self._name])

        inputs = {self._name: replace(signature.inputs[self._name], dtype=self._frame.dtype)}
        for name in signature.states:
            inputs[name] = replace(signature.inputs[name], dtype="float32")
        inputs.setdefault(LENGTHS, TensorSpec("int64", ("N",), is_optional=True))
        self.signature = Signature(inputs, signature.outputs, signature.states)

        shape = self._x.shape
        places = {"T": -1 if self._x.time_axis is None else self._x.time_axis}
        if self._batch_axis is not None:
            places["N"] = self._batch_axis
        others = [axis for axis in range(len(shape)) if axis not in places.values()]
        places["C"] = others[-1] if others else len(shape)
        self.order = AxisOrder("".join(sorted(places, key=places.__getitem__)))

    def _find_batch_axis(self, declared: TensorSpec) -> int | None:
        """An axis that is 1 in a frame, and not its only one. An open one comes first."""
        axes = [axis for axis in range(len(self._x.shape)) if axis != self._x.time_axis]
        ones = [axis for axis in axes if self._x.shape[axis] == 1]
        is_open = {axis: isinstance(size, str) for axis, size in enumerate(declared.shape)}
        open_ones = [axis for axis in ones if is_open.get(axis)]
        if open_ones:
            return open_ones[0]
        has_other_columns = len(axes) > 1 or not self._frame.shape
        return ones[0] if ones and has_other_columns else None

    def sizes(self, x_shape: Shape) -> tuple[int, int]:
        time_axis = self._x.time_axis
        if len(x_shape) == len(self._x.shape):
            steps = 1 if time_axis is None else x_shape[time_axis] // self._x.shape[time_axis]
            rows = 1 if self._batch_axis is None else x_shape[self._batch_axis]
            if x_shape == _resized(self._x.whole_shape(steps), self._batch_axis, rows):
                return steps, rows
        names = {time_axis: "T", self._batch_axis: "N"}
        wanted = shown(tuple(names.get(axis, size) for axis, size in enumerate(self._x.shape)))
        raise TensorError(f"{self._name!r:.260} must have shape {wanted}, got {x_shape}")

    def frames(self, x: Array) -> Array:
        steps, rows = self.sizes(x.shape)
        if self._batch_axis is None:
            by_row = x[None]
        else:
            by_row = np.expand_dims(np.moveaxis(x, self._batch_axis, 0), self._batch_axis + 1)
        axis = self._x.time_axis or 0
        by_step = by_row.reshape(rows, *self._x.shape[:axis], steps, *self._x.shape[axis:])
        return np.moveaxis(by_step, axis + 1, 0).reshape(steps, rows, *map(int, self._frame.shape))

    def state_rows(self, name: str, state: Array, rows: int) -> Array:
        shape = self._streams.description.states[name].shape
        if rows == 1 and state.shape == shape:
            return state[None]
        for axis, size in enumerate(shape):
            if size == 1 and state.shape == _resized(shape, axis, rows):
                return np.moveaxis(state, axis, 0).reshape(rows, *shape)
        raise TensorError(
            f"{name!r:.260} has shape {shape} for one row, and x has {rows}; got {state.shape}"
        )


def _resized(shape: Shape, axis: int | None, size: int) -> Shape:
    return tuple(size if each == axis else old for each, old in enumerate(shape))


def named_inputs(
    signature: Signature, x: object, inputs: Mapping[str, object] | None, **others: object
) -> dict[str, object]:
    """A prompt's inputs by their names, without those that are None."""
    named = dict(inputs or {})
    for name, value in [(signature.main_input, x), *others.items()]:
        if value is None:
            continue
        if name in named:
            raise TensorError(f"the input {name!r:.260} is given twice")
        named[name] = value
    return named
