"""Makes one model of several, in which each one's main output feeds the next one's main input."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from rnncell.errors import DescriptorError, ModelFileError, TensorError, listed
from rnncell.graphs.analysis.costs import GraphCosts
from rnncell.graphs.analysis.flow import DataFlow
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.analysis.states import pair_states
from rnncell.graphs.analysis.structure import all_graphs
from rnncell.graphs.arguments import InputChecker
from rnncell.graphs.audio.forms import MainTensor, Signal, input_shape, needed_opset
from rnncell.graphs.audio.nodes import (
    LEAST_OPSET,
    NodeAdder,
    at_opset,
    floats,
    opset_of,
    set_interface,
)
from rnncell.graphs.description import fits, fixed_sizes, graph_signature, shown
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import DEFAULT_LIMITS
from rnncell.model.audio.descriptor import Audio, InputForm

_FRAME_IN = "join/frame"
_FRAME_OUT = "join/out"


class _JoinedModel:
    """One of the models. `wishes` is the joined model's descriptor, which overrides its `own`."""

    def __init__(
        self,
        number: int,
        model: onnx.ModelProto,
        own: GraphDescriptor,
        wishes: GraphDescriptor,
        taken: set[str],
    ) -> None:
        if own.audio:
            raise DescriptorError(f"model {number} takes audio already: join the plain files")
        self.number = number
        self.model = model
        self.dtype = wishes.dtype if "dtype" in wishes.model_fields_set else own.dtype
        new = _make_names_new(model.graph, taken, f"stage{number}/")
        inputs = {value.name for value in model.graph.input}

        def merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
            renamed = {new[name]: value for name, value in earlier.items() if name in new}
            return renamed | {name: value for name, value in later.items() if name in inputs}

        self.constants = merged(own.constants, wishes.constants)
        self.shapes = merged(own.shapes, wishes.shapes)
        stated = None
        if wishes.states is not None:
            stated = merged({}, wishes.states)
        elif own.states is not None:
            stated = {new.get(name, name): new.get(to, to) for name, to in own.states.items()}
        descriptor = GraphDescriptor(constants=self.constants, shapes=self.shapes, states=stated)
        self.interface = interface = Interface(model, descriptor)
        self.states, self.why_no_states = pair_states(interface, DataFlow(model.graph), stated)
        self.signature = graph_signature(
            interface.inputs, interface.outputs, self.states, self.constants, self.why_no_states
        )
        self.x = self.signature.main_input
        self.y = self.signature.main_output

    def main_input(self, form: InputForm, audio: Audio) -> MainTensor:
        spec = self.interface.inputs[self.x]
        spec = replace(spec, shape=self.shapes.get(self.x, spec.shape))
        return MainTensor(self.x, spec.dtype, input_shape(self.x, spec, form, audio))

    def main_output(self, x: MainTensor) -> MainTensor:
        costs = GraphCosts(self.model, self.interface, DEFAULT_LIMITS.memory)
        checker = InputChecker(
            self.signature, {}, lambda given: costs.state_shapes(self.states, given)
        )
        others = {
            name: shape
            for name, spec in self.interface.inputs.items()
            if not spec.is_optional and (shape := fixed_sizes(spec.shape)) is not None
        }
        try:
            shapes = checker.with_states(others | self.shapes | {x.name: x.shape})
        except TensorError as error:
            raise DescriptorError(f"model {self.number}: {error}") from None
        spec = self.interface.outputs[self.y]
        shape = costs.output_shapes(shapes).get(self.y, fixed_sizes(spec.shape))
        if shape is None:
            raise ModelFileError(f"the size of model {self.number}'s output cannot be told")
        return MainTensor(self.y, spec.dtype, shape)


def joined(
    parts: Sequence[tuple[onnx.ModelProto, GraphDescriptor]], wishes: GraphDescriptor
) -> tuple[onnx.ModelProto, GraphDescriptor]:
    """The model, and the descriptor that goes with it.

    A name that an earlier model has too gets the prefix `stageN/`, where N counts from 1.
    """
    audio = wishes.audio
    if audio and len(audio.between) not in (0, len(parts) - 1):
        raise DescriptorError(
            f"this descriptor is for {len(audio.between) + 1} joined models, got {len(parts)}"
        )
    opsets = [opset_of(model) for model, _ in parts]
    opset = max(*opsets, needed_opset(audio) if audio else LEAST_OPSET)
    taken: set[str] = set()
    stages = [
        _JoinedModel(number, at_opset(model, opset), own, wishes, taken)
        for number, (model, own) in enumerate(parts, 1)
    ]
    model = _side_by_side([stage.model for stage in stages])
    graph = model.graph
    nodes = NodeAdder(graph, "join/")
    declared = {value.name: value for value in (*graph.output, *graph.input)}
    main_inputs = {stage.x for stage in stages}
    main_outputs = {stage.y for stage in stages if stage.y not in stage.states.values()}

    if audio and audio.between:
        x, y, audio = _link_through_frames(stages, nodes, audio)
    else:
        for earlier, later in itertools.pairwise(stages):
            _link(earlier, later, nodes)
        x = declared[stages[0].x]
        y = declared[stages[-1].y]
    inputs = [x, *(value for value in graph.input if value.name not in main_inputs)]
    outputs = [y, *(v for v in graph.output if v.name not in main_outputs and v.name != y.name)]
    set_interface(graph, inputs, outputs)
    return model, _descriptor(stages, wishes, audio, main_inputs - {x.name})


def _descriptor(
    stages: Sequence[_JoinedModel], wishes: GraphDescriptor, audio: Audio | None, fed: set[str]
) -> GraphDescriptor:
    """Names that no model has stay in it, so that loading refuses them."""
    constants = dict(wishes.constants)
    shapes = dict(wishes.shapes)
    states = dict(wishes.states or {})
    for stage in stages:
        constants |= stage.constants
        shapes |= stage.shapes
        states |= stage.states
    dtypes = sorted({stage.dtype for stage in stages})
    if len(dtypes) > 1:
        raise DescriptorError(f"the models have the types {listed(dtypes)}: give a dtype for all")
    is_doubtful = any(stage.why_no_states for stage in stages)
    return GraphDescriptor(
        constants=constants,
        shapes={name: shape for name, shape in shapes.items() if name not in fed},
        states=None if is_doubtful else states,
        audio=audio,
        dtype=dtypes[0],
    )


def _link(earlier: _JoinedModel, later: _JoinedModel, nodes: NodeAdder) -> None:
    """Shapes may differ if both are fixed and equally large."""
    given = earlier.interface.outputs[earlier.y]
    wanted = later.interface.inputs[later.x]
    wanted_shape = later.shapes.get(later.x, wanted.shape)
    source = MainTensor(earlier.y, given.dtype, fixed_sizes(given.shape) or (-1,))
    target = MainTensor(later.x, wanted.dtype, fixed_sizes(wanted_shape) or (-2,))
    has_one_kind = given.dtype.startswith("float") == wanted.dtype.startswith("float")
    if has_one_kind and fits(given.shape, wanted_shape):
        value = source.name
    elif has_one_kind and source.size == target.size:
        value = nodes.reshape(source.name, target.shape)
    else:
        raise DescriptorError(
            f"model {earlier.number} gives {given.dtype} {shown(given.shape)}, and model "
            f"{later.number} takes {wanted.dtype} {shown(wanted_shape)}. If audio is transformed "
            "between them, say so in the descriptor's `audio.between`"
        )
    nodes.cast(value, target.dtype, name=target.name)


def _link_through_frames(
    stages: Sequence[_JoinedModel], nodes: NodeAdder, audio: Audio
) -> tuple[onnx.ValueInfoProto, onnx.ValueInfoProto, Audio]:
    """The joined model takes a windowed frame. Gives its input and output, and its `audio`."""
    signal = Signal(nodes, audio, samples=_FRAME_IN)
    forms = [audio.input, *(junction.input for junction in audio.between)]
    for stage, form, junction in itertools.zip_longest(stages, forms, audio.between):
        x = stage.main_input(form, audio)
        signal.feed(x, form)
        y = stage.main_output(x)
        if junction:
            signal = signal.changed_by(y, junction.output)

    if audio.output in ("mask", "spectrum"):
        out = signal.changed_by(y, audio.output).samples()
        size = audio.frame
    else:
        out = nodes.reshape(y.name, (y.size,))
        size = y.size
    nodes.cast(out, "float32", name=_FRAME_OUT)
    output = "samples" if audio.gives_samples else "values"
    plain = audio.replace(input="samples", between=(), output=output)
    return floats(_FRAME_IN, audio.frame), floats(_FRAME_OUT, size), plain


def _side_by_side(models: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    graph = onnx.GraphProto()
    versions: dict[str, int] = {}
    for model in models:
        graph.MergeFrom(model.graph)
        for each in model.opset_import:
            versions[each.domain] = max(each.version, versions.get(each.domain, 0))
    opsets = list(itertools.starmap(helper.make_opsetid, versions.items()))
    ir_version = max(model.ir_version for model in models)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def _make_names_new(graph: onnx.GraphProto, taken: set[str], prefix: str) -> dict[str, str]:
    """Rename the tensors whose names are `taken`, and take its own. Maps old names to new."""
    new: dict[str, str] = {"": ""}

    def renamed(name: str) -> str:
        if name not in new:
            unique = name
            while unique in taken:
                unique = prefix + unique
            taken.add(unique)
            new[name] = unique
        return new[name]

    for each in all_graphs(graph):
        sparse = [tensor.values for tensor in each.sparse_initializer]
        for value in (*each.input, *each.output, *each.value_info, *each.initializer, *sparse):
            value.name = renamed(value.name)
        for node in each.node:
            node.name = node.name and prefix + node.name  # ONNX Runtime refuses two of one name
            node.input[:] = list(map(renamed, node.input))
            node.output[:] = list(map(renamed, node.output))
    return new
