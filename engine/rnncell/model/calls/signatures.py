"""A cell's signatures, and what its calls cost, from its descriptor."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from rnncell.errors import TensorError, UnknownTensorError, UnsupportedError
from rnncell.model.calls.arguments import MASKS_ITS_PADDING
from rnncell.model.descriptor import Descriptor
from rnncell.model.layers import RESHAPING, Layer, Pool
from rnncell.model.layouts import BATCH_AXES, OPEN_AXES, layout, sizes_of
from rnncell.model.signature import Array, Cost, Signature, StreamSignature, TensorSpec
from rnncell.model.tensors import (
    INPUTS,
    STATES,
    all_step_tensors,
    required_inputs,
    tensor_table,
    weight_shapes,
)

_STATES_IN_ROW = ("c0", "h0")  # their order within each layer of a stream's state
_WORK_OF_STEP = 4096  # what a row's step through one layer costs, however small the cell
_ROWS_AT_A_TIME = 256  # steps times rows, that pass through the layers together
_VECTOR = 16  # the kernels fill each row up to a multiple of at most this many values


@lru_cache(maxsize=1024)
def signature(descriptor: Descriptor) -> Signature:
    table = tensor_table(descriptor)
    states = {first: last for first, last in STATES.items() if first in table}
    inputs = {name: _spec(descriptor, name) for name in INPUTS if name in table}
    inputs["x"] = replace(inputs["x"], vocabulary_size=descriptor.vocabulary_size or None)
    for name in inputs.keys() - required_inputs(descriptor):
        inputs[name] = replace(inputs[name], is_optional=True)

    main, other = ("out", "y") if descriptor.output_layers else ("y", "out")
    gates = all_step_tensors(descriptor)
    return Signature(
        inputs=inputs,
        outputs={name: _spec(descriptor, name) for name in (main, *states.values())},
        states=states,
        extra_outputs={name: _spec(descriptor, name) for name in (other, *gates)},
        answers=(main, other),
        absent_inputs=[name for name in INPUTS if name not in table],
        why_needed={"lengths": MASKS_ITS_PADDING},
    )


def _spec(descriptor: Descriptor, name: str) -> TensorSpec:
    form = layout(descriptor, name, 1, 1)
    sizes = zip(form.axes, form.shape, strict=True)
    return TensorSpec(form.dtype, tuple(a if a in OPEN_AXES else size for a, size in sizes))


class CellCosts:
    """`work_of_frame` is the multiply-adds of one row at one step."""

    def __init__(self, descriptor: Descriptor, work_of_frame: int) -> None:
        self._signature = signature(descriptor)
        scans = len(descriptor.scans)
        self._work_of_frame = work_of_frame + _WORK_OF_STEP * scans
        self._weights = sum(map(math.prod, weight_shapes(descriptor).values()))
        self._state = scans * descriptor.hidden_size
        self._padded_state = scans * _padded(descriptor.hidden_size)
        self._output = descriptor.out_size
        between = 0
        if descriptor.directions == 2:  # which keeps two layers' whole outputs at a time
            between = 2 * _padded(max(descriptor.y_size, descriptor.input_size))
        self._frame = descriptor.x_size + between + descriptor.y_size + descriptor.out_size
        layer_frames = descriptor.input_frames + descriptor.output_frames
        # Gates and their gradients are at most 16 values a unit.
        self._kept = 16 * self._padded_state + 2 * sum(_padded(f.width) for f in layer_frames)
        self._y_size = descriptor.y_size

    def forward(self, steps: int, batch: int) -> Cost:
        # An empty axis counts as one, since the other still costs.
        frames = (steps or 1) * (batch or 1)
        nbytes = 4 * batch * (steps * self._frame + 4 * self._state)
        nbytes += 4 * min(frames, _ROWS_AT_A_TIME) * self._kept  # scratch
        values = frames * self._output + len(self._signature.states) * batch * self._state
        return Cost(steps, batch, frames * self._work_of_frame, nbytes, values)

    def run(self, shapes: Mapping[str, tuple[int, ...]], outputs: Collection[str] | None) -> Cost:
        cost = self.forward(*self._sizes(shapes["x"]))
        extras = [name for name in outputs or () if name in self._signature.extra_outputs]
        if not extras:
            return cost
        frames = cost.steps * cost.batch
        has_gates = any(name not in self._signature.answers for name in extras)
        return cost._replace(
            nbytes=cost.nbytes + 4 * frames * self._kept * has_gates,
            values=cost.values + frames * len(extras) * max(self._y_size, self._state),
        )

    def backward(self, shapes: Mapping[str, tuple[int, ...]], threads: int) -> Cost:
        """Of a training forward and its backward together."""
        cost = self.forward(*self._sizes(shapes["x"]))
        frames = cost.steps * cost.batch
        # Each thread sums gradients of its own. The weights are transposed, and the sum is copied.
        of_weights = (threads + 3) * self._weights
        return cost._replace(
            work=3 * cost.work + 64 * self._weights,
            nbytes=2 * cost.nbytes + 4 * (frames * self._kept + of_weights),
            values=sum(map(math.prod, shapes.values())) + cost.values + self._weights,
        )

    def _sizes(self, x_shape: tuple[int, ...]) -> tuple[int, int]:
        """Steps and batch. An x with the wrong axes costs nothing: the call refuses it at once."""
        axes = self._signature.inputs["x"].shape
        if len(x_shape) != len(axes):
            return 0, 0
        return sizes_of(axes, x_shape)


def _padded(width: int) -> int:
    return -(-width // _VECTOR) * _VECTOR


@dataclass(frozen=True)
class CellStreamSignature(StreamSignature):
    """A state holds its layers from the bottom up, each with its c, if it has one, before its h."""

    descriptor: Descriptor
    costs: CellCosts
    columns: Mapping[str, slice]  # of each state within a layer
    axes: Mapping[str, tuple[str, ...]]  # of each input of `run`

    def state_views(self, rows: Array) -> dict[str, Array]:
        layers = rows.reshape(len(rows), self.descriptor.num_layers, -1)
        return {name: layers[:, :, columns] for name, columns in self.columns.items()}

    def states_by_layer(self, rows: Array) -> dict[str, Array]:
        """The same views as (layers, streams, width), which is how forward takes states."""
        layers = rows.reshape(len(rows), self.descriptor.num_layers, -1).swapaxes(0, 1)
        return {name: layers[:, :, columns] for name, columns in self.columns.items()}

    def frames_from_batch_of_one(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        for name in inputs.keys() - self.frames.inputs.keys():
            raise UnknownTensorError(f"a sequence takes no {name}: send only the real steps")
        frames = {name: self._of_one_stream(name, tensor) for name, tensor in inputs.items()}
        for name, chunk in frames.items():
            frame = self.frames.inputs[name].shape
            if len(chunk) and chunk.shape[1:] != frame:
                got = inputs[name].shape
                raise TensorError(f"{name} must hold {frame[0]} numbers a step, got shape {got}")
        return frames

    def state_from_batch_of_one(self, name: str, tensor: Array) -> Array:
        return self._of_one_stream(name, tensor)

    def _of_one_stream(self, name: str, tensor: Array) -> Array:
        axes = self.axes[name]
        if name == "attention" and tensor.ndim == len(axes) - 1:
            tensor = tensor[..., None]
        shape = _without_batch(axes, tensor.shape)
        if shape is None:
            raise TensorError(
                f"in a sequence, {name} is a batch of one with axes ({', '.join(axes)}); "
                f"got shape {tensor.shape}"
            )
        return tensor.reshape(shape)  # in every format, one row lies in memory step by step

    def to_batch_of_one(self, name: str, tensor: Array) -> Array:
        form = self.descriptor.activation_format
        if name in self.frames.outputs and self.descriptor.pools:
            return tensor[-1:]
        if form == "tnc" or name not in self.frames.outputs:
            return tensor[:, None]
        if form == "ntc":
            return tensor[None]
        return layout(self.descriptor, name, len(tensor), 1).pack(tensor[:, None])

    def cost(self, steps: int, streams: int) -> Cost:
        limit = self.descriptor.max_steps
        if limit and steps > limit:
            raise TensorError(f"x has {steps} steps, but max_steps is {limit}")
        return self.costs.forward(steps, streams)


@lru_cache(maxsize=1024)
def _without_batch(axes: tuple[str, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """None, unless the shape is that of a batch of one."""
    if len(shape) != len(axes):
        return None
    sizes = dict(zip(axes, shape, strict=True))
    if any(sizes.pop(axis, 1) != 1 for axis in BATCH_AXES):
        return None
    first, *blocks = sizes.values()  # steps or layers, then the width in any blocks
    return (first, math.prod(blocks)) if blocks else (first,)


def stream_signature(descriptor: Descriptor, costs: CellCosts) -> CellStreamSignature:
    _check_can_stream(descriptor)
    whole = signature(descriptor)
    stepped = stream_descriptor(descriptor)
    time_major = signature(stepped)

    def frame(spec: TensorSpec) -> TensorSpec:
        return replace(spec, shape=spec.shape[2:])

    inputs = {n: frame(spec) for n, spec in time_major.inputs.items() if "T" in spec.shape}
    outputs = {whole.main_output: frame(time_major.outputs[time_major.main_output])}

    columns, width = {}, 0
    for name in _STATES_IN_ROW:
        if name in whole.states:
            columns[name] = slice(width, width + int(whole.inputs[name].shape[-1]))
            width = columns[name].stop
    return CellStreamSignature(
        frames=Signature(inputs, outputs, states={}, absent_inputs=whole.absent_inputs),
        state_size=descriptor.num_layers * width,
        output_ends_state=not stepped.output_layers,
        state_fields=whole.states,
        descriptor=descriptor,
        costs=costs,
        columns={name: columns[name] for name in whole.states},
        axes={name: layout(descriptor, name, 0, 0).axes for name in whole.inputs},
    )


def stream_descriptor(descriptor: Descriptor) -> Descriptor:
    """The cell that steps batches of streams. It reads the same packed weights.

    A head on the last step runs on every step, since each is the last so far.
    """
    return descriptor.replace(
        activation_format="tnc",
        max_batch=None,
        needs_lengths=False,
        output_layers=[each for each in descriptor.output_layers if not _takes_last_step(each)],
    )


def _takes_last_step(layer: Layer) -> bool:
    return layer.type in ("last_step", "final_states")


def _check_can_stream(descriptor: Descriptor) -> None:
    layers = descriptor.output_layers
    before_pool = takewhile(lambda layer: not isinstance(layer, Pool), layers)
    if descriptor.direction != "forward":
        cause = f"its direction is {descriptor.direction!r}"
    elif stream_descriptor(descriptor).pools:
        cause = "it pools over time by the mean"
    elif descriptor.pools and any(layer.type in RESHAPING for layer in before_pool):
        cause = "it reshapes its frames before it pools over time"  # which packs it otherwise
    else:
        return
    raise UnsupportedError(
        f"this cell cannot stream: {cause}, so it needs the whole sequence at once"
    )
