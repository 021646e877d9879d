"""How a graph's frames and states are laid out. This is stored, so it needs no model file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

from rnncell.cpu.runtime.threads import available_cpus
from rnncell.errors import TensorError
from rnncell.model.number_types import converted
from rnncell.model.signature import Array, Cost, Signature, StreamSignature, TensorSpec

Shape = tuple[int, ...]

_MOST_THREADS = available_cpus()


@dataclass(frozen=True)
class FrameTensor:
    """An input or output at one frame, with the file's type and axes."""

    dtype: str
    shape: Shape
    time_axis: int | None = None  # along which the file's tensor holds one frame after another

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return self.dtype.startswith("float")

    def split(self, tensor: Array) -> Array | None:
        """The file's tensor as (steps, size). None if it has another shape."""
        axis = self.time_axis
        if axis is None or tensor.ndim != len(self.shape):
            return tensor.reshape(1, -1) if tensor.shape == self.shape else None
        steps = tensor.shape[axis] // self.shape[axis]
        if tensor.shape != self.whole_shape(steps):
            return None
        by_step = tensor.reshape(*self.shape[:axis], steps, *self.shape[axis:])
        return np.moveaxis(by_step, axis, 0).reshape(steps, self.size)

    def join(self, frames: Array) -> Array:
        """The file's tensor for these frames. Without a time axis, that is the last one."""
        if self.time_axis is None:
            return frames[-1:].reshape(self.shape)
        by_step = np.moveaxis(frames.reshape(len(frames), *self.shape), 0, self.time_axis)
        return by_step.reshape(self.whole_shape(len(frames)))

    def whole_shape(self, steps: int) -> Shape:
        return tuple(
            size * steps if axis == self.time_axis else size for axis, size in enumerate(self.shape)
        )


class StreamDescription(BaseModel):
    """The main input and output come first. A stream's state holds `states` in their order."""

    model_config = ConfigDict(frozen=True)

    inputs: dict[str, FrameTensor]
    outputs: dict[str, FrameTensor]
    states: dict[str, FrameTensor]  # by their inputs' names; those that the file lacks come last
    runs_on: Literal["slot program", "ONNX Runtime"]
    why: str
    work: int  # multiply-adds of one frame
    scratch_bytes: int  # of each thread of a call


@dataclass(frozen=True)
class GraphStreamSignature(StreamSignature):
    description: StreamDescription
    constants: Mapping[str, object]  # the descriptor's
    state_of_output: Mapping[str, str]

    def state_views(self, rows: Array) -> dict[str, Array]:
        views = {}
        start = 0
        for name, state in self.description.states.items():
            views[name] = rows[:, start : start + state.size].reshape(len(rows), *state.shape)
            start += state.size
        return views

    def frames_from_batch_of_one(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        for name in inputs.keys() & self.constants.keys():
            given = inputs[name]
            if not np.array_equal(
                given.ravel(), np.array(self.constants[name], given.dtype).ravel()
            ):
                raise TensorError(f"in a sequence, {name!r:.260} is the descriptor's constant")
        self.frames.check_inputs(inputs.keys() - self.constants.keys())

        frames: dict[str, Array] = {}
        for name, tensor in self.description.inputs.items():
            rows = tensor.split(inputs[name])
            if rows is None:
                sizes = ["T" if a == tensor.time_axis else s for a, s in enumerate(tensor.shape)]
                raise TensorError(
                    f"in a sequence, {name!r:.260} has shape ({', '.join(map(str, sizes))}); "
                    f"got {inputs[name].shape}"
                )
            if frames and tensor.time_axis is None:  # it holds for all the main input's steps
                rows = rows.repeat(len(frames[self.frames.main_input]), axis=0)
            rows = _as_frames(rows)
            frames[name] = rows if self.frames.inputs[name].shape else rows[:, 0]
        return frames

    def state_from_batch_of_one(self, name: str, tensor: Array) -> Array:
        shape = self.description.states[name].shape
        if tensor.shape != shape:
            raise TensorError(f"in a sequence, {name!r:.260} has shape {shape}; got {tensor.shape}")
        return _as_frames(tensor)

    def to_batch_of_one(self, name: str, tensor: Array) -> Array:
        if name not in self.description.outputs:
            state = self.description.states[self.state_of_output[name]]
            return _as_in_file(tensor, state)
        output = self.description.outputs[name]
        if output.time_axis is None and not len(tensor):
            raise TensorError(f"{name!r:.260} needs at least one step")
        return _as_in_file(output.join(tensor), output)

    def cost(self, steps: int, streams: int) -> Cost:
        description = self.description
        frames = (steps or 1) * (streams or 1)
        values = sum(tensor.size for tensor in description.outputs.values())
        taken = sum(tensor.size for tensor in description.inputs.values())
        # Inputs may be converted, outputs are joined, and the earlier states may be kept.
        nbytes = 4 * frames * (taken + 3 * values) + 8 * streams * self.state_size
        nbytes += description.scratch_bytes * min(streams, _MOST_THREADS)
        return Cost(steps, streams, frames * description.work, nbytes, frames * values)


def graph_stream_signature(
    description: StreamDescription, states: Mapping[str, str], constants: Mapping[str, object]
) -> GraphStreamSignature:
    """`states` and `constants` are the file's own."""
    inputs = {
        name: TensorSpec("float32", (tensor.size,)) for name, tensor in description.inputs.items()
    }
    main_name, main = next(iter(description.inputs.items()))
    if _is_one_id(main):
        inputs[main_name] = TensorSpec("int64", ())
    outputs = {name: _output_frame(tensor) for name, tensor in description.outputs.items()}
    return GraphStreamSignature(
        frames=Signature(inputs, outputs, states={}, answers=list(outputs)),
        state_size=sum(state.size for state in description.states.values()),
        output_ends_state=False,
        state_fields={},
        description=description,
        constants=constants,
        state_of_output={output: name for name, output in states.items()},
    )


def _as_frames(array: Array) -> Array:
    """Streams take no booleans, and no float64."""
    return converted(array, np.dtype(np.float32)) if array.dtype.char in "?d" else array


def _as_in_file(array: Array, tensor: FrameTensor) -> Array:
    """A type that the caller has narrowed it to stays."""
    is_narrowed = array.dtype not in (np.float32, np.int64)
    return array if is_narrowed else converted(array, np.dtype(tensor.dtype))


def _is_one_id(tensor: FrameTensor) -> bool:
    return "int" in tensor.dtype and tensor.size == 1


def _output_frame(tensor: FrameTensor) -> TensorSpec:
    if _is_one_id(tensor):
        return TensorSpec("int64", ())
    return TensorSpec("float32" if tensor.is_real else "int64", (tensor.size,))
