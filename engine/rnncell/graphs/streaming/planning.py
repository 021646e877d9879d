"""Plans a graph's streams, or says why it has none."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper

from rnncell.errors import DescriptorError, LimitError, ModelFileError
from rnncell.graphs.analysis import operators
from rnncell.graphs.analysis.structure import all_graphs, all_nodes, label, operator, stored_tensors
from rnncell.graphs.arguments import Shape
from rnncell.graphs.description import fixed_sizes
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.planning import GraphPlan
from rnncell.graphs.streaming.checking import check_stream
from rnncell.graphs.streaming.frame_graph import FrameGraph, NotStreamable
from rnncell.graphs.streaming.framing import TRACED_STEPS, Framing, TimeAxes
from rnncell.graphs.streaming.signature import (
    FrameTensor,
    StreamDescription,
    graph_stream_signature,
)
from rnncell.graphs.streaming.stepping import GraphStepper, RuntimeStepper, SlotStepper

_MOST_CHECKED_STEPS = 256


class StreamPlan(NamedTuple):
    stepper: GraphStepper
    frame: GraphPlan  # which runs one frame; it may be the whole graph's


class _Refusal(NamedTuple):
    """Of one guess at the time axes. The largest is of the guess that was most likely right."""

    has_met_recurrence: bool
    has_met_window: bool
    is_open: bool
    nodes_done: int
    cause: str


def plan_streams(whole: GraphPlan) -> StreamPlan:
    """Raises `NotStreamable`."""
    if not whole.slots:  # which has no randomness in the branches that it takes
        _check_not_random(whole.model.graph)
    framing = Framing(whole)
    refusals = []
    for guess in framing.guesses():
        outcome = _along(guess, framing, whole)
        if isinstance(outcome, StreamPlan):
            return outcome
        if outcome:
            refusals.append(outcome)

    likeliest = max(refusals, default=None)
    description = whole.description
    if whole.states:
        has_time = likeliest and likeliest.has_met_recurrence and likeliest.is_open
        if likeliest and has_time and not description.descriptor.shapes:
            raise NotStreamable(
                f"{likeliest.cause}. To take a whole chunk for one frame, give its shape in a "
                "descriptor's `shapes`"
            )
        return plan_frame(framing.as_it_is({}), whole)
    if not (likeliest and likeliest.has_met_recurrence):
        for model in framing.opened():
            if plan := _with_an_open_axis(model, whole):
                return plan

    cause = likeliest.cause if likeliest else "no recurrent node runs along an axis of its input"
    if description.why_no_states:
        cause += f". Nor are any of its inputs taken for states: {description.why_no_states}"
    raise NotStreamable(cause)


def _with_an_open_axis(model: onnx.ModelProto, whole: GraphPlan) -> StreamPlan | None:
    descriptor = GraphDescriptor(constants=whole.description.descriptor.constants)
    try:
        opened = _new_plan(model, descriptor, whole)
    except NotStreamable:
        return None
    framing = Framing(opened)
    for guess in framing.guesses():
        outcome = _along(guess, framing, opened) if guess.is_open else None
        if isinstance(outcome, StreamPlan):
            return outcome
    return None


def _along(guess: TimeAxes, framing: Framing, whole: GraphPlan) -> StreamPlan | _Refusal | None:
    """None if nothing in the graph runs along these axes."""
    outcome = _rewritten(guess, framing, whole)
    if not isinstance(outcome, StreamPlan) and whole.states and guess.is_open:
        # Its own states may be all that it needs. Only the check shows that, so it is a long one.
        with suppress(NotStreamable):
            return _checked(framing.as_it_is(guess.axes), whole, _MOST_CHECKED_STEPS)
    return outcome


def _rewritten(guess: TimeAxes, framing: Framing, whole: GraphPlan) -> StreamPlan | _Refusal | None:
    try:
        rewriter = framing.rewriter(guess)
    except NotStreamable as refusal:
        return _Refusal(False, False, guess.is_open, 0, str(refusal))
    try:
        frame = rewriter.rewrite()
        if not rewriter.has_met_recurrence and not (guess.is_open and frame.history):
            return None
        framing.check_batch(guess, frame)
        # An open axis is checked at another length than was traced, which fills every history.
        other_length = min(TRACED_STEPS + 4 + frame.history, _MOST_CHECKED_STEPS)
        return _checked(frame, whole, other_length if guess.is_open else guess.length)
    except NotStreamable as refusal:
        met = rewriter.has_met_recurrence, rewriter.has_met_window
        return _Refusal(*met, guess.is_open, rewriter.nodes_done, str(refusal))


def _checked(frame: FrameGraph, whole: GraphPlan, steps: int) -> StreamPlan:
    plan = plan_frame(frame, whole)
    check_stream(whole, plan.stepper, steps)
    return plan


def plan_frame(frame: FrameGraph, whole: GraphPlan) -> StreamPlan:
    if set(frame.states.values()) >= whole.interface.outputs.keys():
        frame = _with_an_answer(frame, whole.description.signature.main_output)
    plan = _plan_of(frame, whole)
    signature = graph_stream_signature(
        _described(frame, plan, whole), whole.states, whole.description.descriptor.constants
    )
    if plan.slots:
        return StreamPlan(SlotStepper(signature, plan.slots, whole.threads), plan)
    dtypes = {name: spec.dtype for name, spec in plan.interface.inputs.items()}
    stepper = RuntimeStepper(signature, plan.run, plan.interface.constants, plan.states, dtypes)
    return StreamPlan(stepper, plan)


def _with_an_answer(frame: FrameGraph, main_output: str) -> FrameGraph:
    """Where every output continues a state, the main one is given out as well."""
    model = onnx.ModelProto()
    model.CopyFrom(frame.model)
    twin = model.graph.output.add()
    twin.CopyFrom(next(value for value in model.graph.output if value.name == main_output))
    twin.name = f"{main_output} as a state"
    model.graph.node.append(helper.make_node("Identity", [main_output], [twin.name]))
    states = {
        n: twin.name if output == main_output else output for n, output in frame.states.items()
    }
    return replace(frame, model=model, states=states)


def _plan_of(frame: FrameGraph, whole: GraphPlan) -> GraphPlan:
    if frame.model is whole.model and whole.known_shapes == frame.shapes:
        return whole
    names = {value.name for value in frame.model.graph.input}
    constants = whole.description.descriptor.constants
    descriptor = GraphDescriptor(
        constants={name: value for name, value in constants.items() if name in names},
        shapes=frame.shapes,
        states=frame.states,
    )
    return _new_plan(frame.model, descriptor, whole)


def _new_plan(model: onnx.ModelProto, descriptor: GraphDescriptor, whole: GraphPlan) -> GraphPlan:
    data = model.SerializeToString()
    descriptor = descriptor.replace(dtype=whole.description.descriptor.dtype)
    try:
        return GraphPlan(model, data, descriptor, whole.threads, whole.limits, offers=dict)
    except (DescriptorError, LimitError, ModelFileError) as error:
        raise NotStreamable(f"one frame of it cannot run: {error}") from None


def _described(frame: FrameGraph, plan: GraphPlan, whole: GraphPlan) -> StreamDescription:
    """Tensors have the file's types, also where the frame graph has widened them."""
    inputs = {**plan.interface.inputs, **whole.interface.inputs}
    shapes = _output_shapes(frame, plan)
    for name, output in frame.states.items():
        if inputs[name].dtype == "float64":
            raise NotStreamable(
                f"its state {name!r:.260} is float64, and a stream would round it to float32 at "
                "each step. Export the model in float32"
            )
        if shapes[output] != frame.shapes[name]:
            raise NotStreamable(
                f"its state {name!r:.260} goes in as {frame.shapes[name]} and comes out as "
                f"{shapes[output]}"
            )
    tensors = {
        name: FrameTensor(inputs[name].dtype, shape, frame.input_axes.get(name))
        for name, shape in frame.shapes.items()
    }
    cost = plan.cost(frame.shapes)
    slots = plan.slots
    return StreamDescription(
        inputs={name: tensor for name, tensor in tensors.items() if name not in frame.states},
        outputs={
            name: FrameTensor(spec.dtype, shapes[name], frame.output_axes.get(name))
            for name, spec in whole.interface.outputs.items()
            if name not in frame.states.values()
        },
        states={name: tensors[name] for name in plan.states},
        runs_on=plan.description.runs_on,
        why=plan.description.why,
        work=cost.work,
        scratch_bytes=slots.most_scratch_bytes() if slots else cost.nbytes,
    )


def _output_shapes(frame: FrameGraph, plan: GraphPlan) -> Mapping[str, Shape]:
    if plan.slots:
        return plan.slots.runner.output_shapes
    shapes = {output: frame.shapes[name] for name, output in frame.states.items()}
    shapes |= plan.costs.output_shapes(frame.shapes)
    for name, spec in plan.interface.outputs.items():
        sizes = shapes.get(name, fixed_sizes(spec.shape))
        if sizes is None:
            given = f"{frame.shapes!s:.400}"
            raise NotStreamable(f"the size of {name!r:.260} cannot be told for inputs of {given}")
        shapes[name] = sizes
    return shapes


def _check_not_random(graph: onnx.GraphProto) -> None:
    tensors = {n: t for each in all_graphs(graph) for n, t in stored_tensors(each).items()}

    def may_drop(dropout: onnx.NodeProto) -> bool:
        training = dropout.input[2] if len(dropout.input) > 2 else ""
        is_off = training in tensors and not numpy_helper.to_array(tensors[training]).any()
        return bool(training) and not is_off

    for node in all_nodes(graph):
        if operator(node) in operators.RANDOM or (operator(node) == "Dropout" and may_drop(node)):
            raise NotStreamable(
                f"{label(node)} draws random numbers, so a repeated step would give another result"
            )
