"""Walks a whole-sequence graph, and has each node rewritten for one frame."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, inliner

from rnncell.graphs.analysis.flow import DataFlow
from rnncell.graphs.arguments import Feeds, Shapes
from rnncell.graphs.streaming.frame_graph import FrameGraph, NotStreamable
from rnncell.graphs.streaming.rewriting import recurrences, windows
from rnncell.graphs.streaming.rewriting.framewise import Operands, rewrite_framewise
from rnncell.graphs.streaming.rewriting.probing import Prober
from rnncell.graphs.streaming.rewriting.timeline import Live, Operand, Timed, Untimed
from rnncell.graphs.streaming.rewriting.writer import FrameWriter
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody, Node, read_graph
from rnncell.graphs.tracing.values.tensors import GraphTensor, constant, dtype_of

_NO_END = 2**31 - 1  # exporters write this, or more, for a slice that goes to the end


class Rewriter:
    """One attempt, with one choice of the inputs' time axes.

    `shapes` are those of a sequence, for every input but the constants. `is_open` says that the
    file takes other lengths too. Afterwards its attributes tell how far the attempt came.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        shapes: Shapes,
        axes: Mapping[str, int],
        constants: Feeds,
        states: Mapping[str, str],
        is_open: bool,
    ) -> None:
        self._model = inliner.inline_local_functions(model) if model.functions else model
        self._shapes = shapes
        self._axes = axes
        self._constants = constants
        self._states = states
        self._is_open = is_open
        [self._length] = {shapes[name][axis] for name, axis in axes.items()}
        self._prober = Prober(self._model, self._length)
        self._writer = FrameWriter(self._model)
        flow = DataFlow(self._model.graph)
        carried = {name for state in states for name in flow.affected_by(state)}
        self._recurrences = recurrences.Recurrences(
            self._prober, self._writer, self._length, carried
        )
        self._values: dict[str, Operand] = {}
        self._stored: dict[str, onnx.TensorProto] = {}
        self.has_met_recurrence = False  # that runs along these axes
        self.has_met_window = False
        self.nodes_done = 0

    def rewrite(self) -> FrameGraph:
        """Raises `NotStreamable`."""
        try:
            inputs = self._declare_inputs()
            body = read_graph(self._model.graph)
            self._walk(body)
            outputs = {name: self._output(name) for name in body.outputs}
        except NotTraceable as refusal:
            raise NotStreamable(f"its time axis cannot be traced: {refusal}") from None

        added = self._writer.states
        frames = [tensor.frame() for tensor in inputs]
        model = self._writer.finish(frames, [tensor.frame() for tensor in outputs.values()])
        every_input = [*frames, *(state for state, _ in added.values())]
        return FrameGraph(
            model,
            shapes={tensor.name: tensor.shape for tensor in every_input},
            states={**self._states, **{name: output for name, (_, output) in added.items()}},
            input_axes=dict(self._axes),
            output_axes={n: each.axis for n, each in outputs.items() if isinstance(each, Timed)},
            history=self._writer.history,
        )

    def _declare_inputs(self) -> list[Live]:
        inputs: list[Live] = []
        for value in self._model.graph.input:
            name = value.name
            dtype = dtype_of(value.type.tensor_type.elem_type)
            if name in self._constants:
                self._values[name] = constant(self._constants[name], dtype)
            elif name in self._axes:
                steps = np.arange(self._length)
                inputs.append(Timed(name, self._shapes[name], dtype, self._axes[name], steps))
            elif name in self._shapes:
                inputs.append(Untimed(name, self._shapes[name], dtype))
        self._values.update({tensor.name: tensor for tensor in inputs})
        return inputs

    def _value(self, name: str) -> Operand:
        if name not in self._values:
            if name not in self._stored:
                raise NotTraceable(f"nothing that can be traced gives {name!r:.200}")
            self._values[name] = self._prober.initializer(self._stored[name])
        return self._values[name]

    def _walk(self, body: GraphBody) -> None:
        self._stored |= body.initializers  # names are unique, in all branches together
        for node in body.nodes:
            condition = self._value(node.inputs[0]) if node.op == "If" else None
            if isinstance(condition, GraphTensor):
                self._follow(node, "then_branch" if condition.known().any() else "else_branch")
            else:
                self._add(node)

    def _follow(self, node: Node, choice: str) -> None:
        branch = node.attributes[choice]
        self._walk(branch)
        for source, name in zip(branch.outputs, node.outputs, strict=True):
            proto = helper.make_node("Identity", [source], [name])
            self._add(Node("Identity", node.name, [source], [name], proto=proto))

    def _add(self, node: Node) -> None:
        operands = {name: self._value(name) for name in node.reads()}
        try:
            self._values |= self._results(node, operands)
        except NotStreamable as refusal:
            raise NotStreamable(f"{node} {refusal}") from None
        except (LookupError, TypeError, ValueError) as error:  # it was not validated beforehand
            raise NotTraceable(f"{node}: its inputs and attributes do not fit: {error}") from None
        self.nodes_done += 1

    def _results(self, node: Node, operands: Operands) -> dict[str, Operand]:
        if recurrences.runs_along_time(node, operands):
            self.has_met_recurrence = True
            return self._recurrences.along_time(node, operands)
        if recurrences.runs_within_frames(node, operands):
            return self._recurrences.within_frames(node, operands)
        if windows.slides_over_time(node, operands):
            self.has_met_window = True
            return windows.rewrite_window(node, operands, self._prober, self._writer)
        if node.op == "Slice" and self._is_open:
            _check_bounds(node, operands)
        return rewrite_framewise(node, operands, self._prober, self._writer)

    def _output(self, name: str) -> Live:
        value = self._writer.aligned(self._value(name))
        if isinstance(value, list):
            raise NotStreamable(f"its output {name!r:.200} is a sequence of tensors")
        if isinstance(value, GraphTensor):
            self._writer.name_of(name, value)
            return Untimed(name, value.shape, value.dtype)
        if isinstance(value, Timed):
            if name in self._states.values():
                raise NotStreamable(f"its state's output {name!r:.200} has a time axis")
            steps = np.arange(self._length).repeat(value.frame_shape[value.axis])
            if not np.array_equal(value.steps, steps):
                raise NotStreamable(
                    f"its output {name!r:.200} does not hold one frame for each step of the input"
                )
        if value.name != name:
            self._writer.add("Identity", [value.name], name)
        return replace(value, name=name)


def _check_bounds(node: Node, operands: Operands) -> None:
    """A slice that leaves a short sequence whole may cut a longer one, as `x[-24:]` does."""
    x = operands[node.inputs[0]]
    if not isinstance(x, Timed):
        return
    fields = dict(node.attributes)  # before opset 10
    for field, name in zip(("starts", "ends", "axes"), node.inputs[1:], strict=False):
        operand = operands.get(name)
        if isinstance(operand, GraphTensor):
            fields[field] = operand.known().tolist()
    size = x.shape[x.axis]
    axes = fields.get("axes", range(len(x.shape)))
    for start, end, axis in zip(fields["starts"], fields["ends"], axes, strict=False):
        is_bounded = -_NO_END < start <= -size or size < end < _NO_END
        if axis % len(x.shape) == x.axis and is_bounded:
            raise NotStreamable("keeps a fixed number of the sequence's steps")
