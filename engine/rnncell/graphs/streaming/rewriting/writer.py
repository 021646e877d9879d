"""Writes the frame graph. It uses only operators that mean the same in every opset."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rnncell.graphs.analysis.structure import all_graphs
from rnncell.graphs.arguments import Shape
from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.streaming.rewriting.timeline import Live, Operand, Timed, Untimed, resized
from rnncell.graphs.tracing.nodes import Node
from rnncell.graphs.tracing.values.tensors import GraphTensor
from rnncell.model.signature import Array

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, each had to be an input too


class FrameWriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._source = model
        self._taken = _names_in(model.graph)
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, Array] = {}
        self.states: dict[str, tuple[Untimed, str]] = {}  # those added, each with its output
        self.history = 0  # the frames that all histories hold together

    def new_name(self, wish: str) -> str:
        name = wish
        count = 1
        while name in self._taken:
            count += 1
            name = f"{wish}.{count}"
        self._taken.add(name)
        return name

    def constant(self, values: Array) -> str:
        name = self.new_name(f"constant.{len(self._constants)}")
        self._constants[name] = values
        return name

    def add(self, op: str, inputs: Sequence[str], name: str = "", **attributes: Any) -> str:
        """A node with one result. Returns its name."""
        name = name or self.new_name(f"{op}.{len(self._nodes)}")
        self._nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def take(self, name: str, indices: Iterable[int], axis: int) -> str:
        table = self.constant(np.fromiter(indices, np.int32))
        return self.add("Gather", [name, table], axis=axis)

    def reshape(self, name: str, shape: Shape, result: str = "") -> str:
        return self.add("Reshape", [name, self.constant(np.array(shape, np.int64))], result)

    def name_of(self, name: str, operand: Operand) -> str:
        """Under which the frame graph has an operand. A constant is stored now."""
        if isinstance(operand, Live):
            return operand.name
        if not isinstance(operand, GraphTensor):
            raise NotStreamable("reads a sequence of tensors")
        self._constants[name] = operand.known()
        return name

    def copy(self, node: Node, operands: Mapping[str, Operand], **changes: Any) -> None:
        """The node, on these operands, and with some attributes changed."""
        names = {name: self.name_of(name, operands[name]) for name in node.reads()}
        if node.op == "Cast" and node.attributes["to"] == TensorProto.FLOAT16:
            changes["to"] = TensorProto.FLOAT  # as for its constants, which tracing has widened
        inputs = [names[name] if name else "" for name in node.inputs]
        proto = helper.make_node(node.op, inputs, node.outputs, node.proto.name, **changes)
        proto.attribute.extend(each for each in node.proto.attribute if each.name not in changes)
        self._nodes.append(proto)

    def state(self, wish: str, shape: Shape, dtype: np.dtype[Any]) -> Untimed:
        """A new input, which is zero at first. `continue_state` must give its next value."""
        state = Untimed(self.new_name(wish), shape, dtype)
        self.states[state.name] = (state, self.new_name(f"{state.name}.next"))
        return state

    def continue_state(self, state: Untimed, next_value: str) -> None:
        self.add("Identity", [next_value], self.states[state.name][1])

    def beginning_as(self, state: Untimed, initial: Operand) -> Untimed:
        """The state's value, or at a stream's first frame this one."""
        if isinstance(initial, GraphTensor) and not initial.known().any():
            return state
        first = self.name_of(self.new_name(f"{state.name}.first"), initial)
        return replace(state, name=self.add("Where", [self._has_started, state.name, first]))

    @cached_property
    def _has_started(self) -> str:
        flag = self.state("started", (1,), np.dtype(np.float32))
        self.continue_state(flag, self.constant(np.ones(1, np.float32)))
        return self.add("Cast", [self.reshape(flag.name, ())], to=TensorProto.BOOL)

    def window(self, x: Timed, earlier: int, fill: float, wish: str) -> str:
        """The latest `earlier` frames of x and then the current one, joined along its axis."""
        if not x.is_consecutive:
            raise NotStreamable("needs earlier steps of a tensor whose time axis is merged")
        if not earlier:
            return x.name
        self.history += earlier
        state = self.state(f"{wish}.history", resized(x.shape, x.axis, earlier), x.dtype)
        before = self.beginning_as(state, GraphTensor(np.array(fill, x.dtype), x.dtype))
        window = self.add("Concat", [before.name, x.name], axis=x.axis)
        self.continue_state(state, self.take(window, range(1, earlier + 1), x.axis))
        return window

    def aligned(self, operand: Operand) -> Operand:
        """Padding at the start becomes a real delay, so that position i is computed at step i."""
        if not isinstance(operand, Timed) or not operand.lead:
            return operand
        window = self.window(operand, operand.lead, operand.fill, operand.name)
        oldest = self.take(window, [0], operand.axis)
        return replace(operand, name=oldest, steps=operand.steps + operand.lead)

    def finish(self, inputs: Iterable[Untimed], outputs: Iterable[Untimed]) -> onnx.ModelProto:
        states = [state for state, _ in self.states.values()]
        next_states = [replace(state, name=output) for state, output in self.states.values()]
        graph = helper.make_graph(
            self._nodes,
            "one frame",
            [_declared(each) for each in (*inputs, *states)],
            [_declared(each) for each in (*outputs, *next_states)],
            [numpy_helper.from_array(values, name) for name, values in self._constants.items()],
        )
        ir_version = max(self._source.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
        return helper.make_model(
            graph, opset_imports=self._source.opset_import, ir_version=ir_version
        )


def _declared(tensor: Untimed) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(tensor.name, element_type, tensor.shape)


def _names_in(graph: onnx.GraphProto) -> set[str]:
    names: set[str] = set()
    for each in all_graphs(graph):
        names.update(value.name for value in each.input)
        names.update(tensor.name for tensor in each.initializer)
        names.update(name for node in each.node for name in node.output)
    return names
