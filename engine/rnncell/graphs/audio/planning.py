"""Plans a graph whose descriptor has `audio`. Its input is x and its output is out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from rnncell.errors import DescriptorError, TensorError, listed
from rnncell.graphs import saved
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.analysis.structure import RECURRENT_OPERATORS, all_nodes
from rnncell.graphs.arguments import Feeds, Shapes
from rnncell.graphs.audio.forms import MainTensor, input_shape
from rnncell.graphs.audio.rewriting import taking_hops
from rnncell.graphs.audio.signature import cost_of_samples
from rnncell.graphs.audio.stepping import SampleStepper
from rnncell.graphs.cells import Offers
from rnncell.graphs.description import fixed_sizes
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import GraphLimits
from rnncell.graphs.planning import GraphPlan
from rnncell.graphs.streaming.frame_graph import FrameGraph, NotStreamable
from rnncell.graphs.streaming.planning import StreamPlan, plan_frame, plan_streams
from rnncell.model.audio.descriptor import Audio
from rnncell.model.audio.samples import END_OF_AUDIO, check_one_channel, scaled_samples
from rnncell.model.signature import Array, Cost, Signature, TensorSpec


class SampleChecker:
    """What `InputChecker` is to other graphs."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def feeds(self, inputs: Mapping[str, object]) -> Feeds:
        x = self._samples(inputs)
        check_one_channel(x.shape)
        return {"x": x.reshape(-1)}

    def many_feeds(self, inputs: Mapping[str, object]) -> tuple[int, Feeds]:
        x = self._samples(inputs)
        if x.ndim != 2:
            raise TensorError(f"x must be (runs, samples), got shape {x.shape}")
        return len(x), {"x": x}

    def _samples(self, inputs: Mapping[str, object]) -> Array:
        if not isinstance(inputs, Mapping):
            raise TensorError(f"inputs must map names to tensors, got {type(inputs).__name__}")
        self._signature.check_inputs(inputs)
        return scaled_samples(inputs["x"])


class AudioPlan:
    """What `GraphPlan` is to other graphs. A run is a stream from its start to its end."""

    slots = None  # no call goes straight to a slot program

    def __init__(
        self,
        model: onnx.ModelProto,
        onnx_bytes: bytes,
        descriptor: GraphDescriptor,
        audio: Audio,
        threads: int,
        limits: GraphLimits,
        offers_for: Callable[[onnx.ModelProto], Offers],
    ) -> None:
        if audio.between:
            raise DescriptorError(
                f"this descriptor is for {len(audio.between) + 1} joined models, and there is "
                "one: give them all, in order, to `rnncell.join` or with --join"
            )
        own = _with_input_shape(model, descriptor, audio)
        whole = GraphPlan(model, onnx_bytes, own, threads, limits, offers=dict)
        try:
            is_sized = own.shapes == descriptor.shapes
            hops = _plan_hops(_plan_one_frame(whole, is_sized), audio)
        except NotStreamable as refusal:
            raise DescriptorError(f"audio needs a graph that streams: {refusal}") from None
        if descriptor.is_narrow:
            hops.frame.apply_dtype(offers_for(hops.frame.model))
        self.stepper = SampleStepper(hops.stepper, audio)

        row = self.stepper.signature.output
        out = replace(row, shape=("samples",) if audio.gives_samples else ("frames", *row.shape))
        self.description = hops.frame.description.model_copy(
            update={
                "version": saved.fingerprint(descriptor, onnx_bytes),
                "descriptor": descriptor,
                "inputs": {"x": TensorSpec("float32", ("samples",), sample_rate=audio.rate)},
                "outputs": {"out": out},
                "states": {},
                "stream": hops.stepper.signature.description,
                "nodes": whole.description.nodes,
                "parameters": whole.description.parameters,
            }
        )
        self._signature = self.description.signature
        self.checker = SampleChecker(self._signature)

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        [out] = self.run_many(1, {"x": feeds["x"][None]}, outputs)
        return [out[0]]

    def run_many(self, runs: int, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        if not runs:
            raise TensorError("the first axis of x, which counts the runs, is empty")
        ended = np.pad(feeds["x"], ((0, 0), (0, 1)), constant_values=END_OF_AUDIO)
        states = np.zeros((runs, self.stepper.signature.state_size), np.float32)
        out = self.stepper.step({"x": ended.T[:, :, None]}, states, None)
        return [np.ascontiguousarray(out.swapaxes(0, 1))]

    def cost(self, shapes: Shapes) -> Cost:
        self._signature.check_inputs(shapes)
        check_one_channel(shapes["x"])
        return cost_of_samples(self.stepper.signature, shapes["x"][0], 1)


def _with_input_shape(
    model: onnx.ModelProto, descriptor: GraphDescriptor, audio: Audio
) -> GraphDescriptor:
    """The descriptor of the file's own graph, whose open sizes follow from the frame."""
    interface = Interface(model, descriptor)
    taken = {*descriptor.constants, *(descriptor.states or ())}
    name = next((name for name in interface.inputs if name not in taken), None)
    shapes = dict(descriptor.shapes)
    if name is not None and name not in shapes:
        spec = interface.inputs[name]
        if fixed_sizes(spec.shape) is None:
            shapes[name] = input_shape(name, spec, audio.input, audio)
    return descriptor.replace(audio=None, shapes=shapes)


def _plan_one_frame(whole: GraphPlan, is_sized: bool) -> StreamPlan:
    """With states added, if the file takes a whole sequence of frames.

    `is_sized` says that the input's shape comes from the file or the user, and not from us.
    """
    try:
        return plan_streams(whole)
    except NotStreamable:
        operators = {node.op_type for node in all_nodes(whole.model.graph)}
        has_memory = whole.states or not operators.isdisjoint({*RECURRENT_OPERATORS, "Scan"})
        if has_memory or not is_sized or whole.known_shapes is None:
            raise
    return _as_a_frame(whole)  # each frame on its own


def _as_a_frame(plan: GraphPlan) -> StreamPlan:
    if plan.known_shapes is None:
        raise NotStreamable(plan.description.why)
    return plan_frame(FrameGraph(plan.model, dict(plan.known_shapes), plan.states), plan)


def _plan_hops(one_frame: StreamPlan, audio: Audio) -> StreamPlan:
    stream = one_frame.stepper.signature.description
    frame = one_frame.frame
    x_name, *further = stream.inputs
    if further:
        advice = frame.description.why_no_states or "Fix it under `constants`"
        raise DescriptorError(
            f"audio: the samples go to {x_name!r:.260}, and nothing feeds {listed(further)}. "
            f"{advice}"
        )
    y_name = next(iter(stream.outputs))
    spec = replace(frame.interface.inputs[x_name], shape=stream.inputs[x_name].shape)
    x = MainTensor(x_name, spec.dtype, input_shape(x_name, spec, audio.input, audio))
    y = MainTensor(y_name, stream.outputs[y_name].dtype, stream.outputs[y_name].shape)

    shapes = {name: state.shape for name, state in stream.states.items()}
    stated = frame.description.descriptor.replace(shapes=shapes, states=frame.states)
    model, descriptor = taking_hops(frame.model, stated, audio, x, y)
    descriptor = descriptor.replace(dtype=stated.dtype)
    data = model.SerializeToString()
    return _as_a_frame(GraphPlan(model, data, descriptor, frame.threads, frame.limits, offers=dict))
