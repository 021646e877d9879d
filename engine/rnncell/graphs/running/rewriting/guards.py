"""Rewrites the nodes on which ONNX Runtime would end the process."""

import itertools
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from rnncell.graphs.analysis.structure import all_graphs, all_nodes, operator

_RECURRENT = "rnncell/guard/recurrent/"  # begins the name of each node and tensor that is added
_EINSUM = "rnncell/guard/einsum/"
_DIVISION = "rnncell/guard/division/"

# What it means when a node whose name begins so fails.
GUARD_FAILURES = {
    _RECURRENT: "a recurrent node would get no steps or no rows. Is an input too short?",
    _EINSUM: "an Einsum node would get an empty tensor. Is an input too short?",
}

# These abort on an empty batch, and GRU on no steps too. A Reshape to such a shape changes nothing
# and copies nothing, but it fails properly if a size that it keeps (0) is zero.
_GUARDING_SHAPES = {
    "LSTM": (-1, 0, 0),
    "com.microsoft.DynamicQuantizeLSTM": (-1, 0, 0),
    "GRU": (0, 0, -1),
}
_OVERFLOWING_TYPES = (TensorProto.INT32, TensorProto.INT64)  # narrower ones are widened to divide


class _Guard:
    """Nodes that go before another one."""

    def __init__(self, number: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._number = number

    def check_steps_and_rows(self, node: onnx.NodeProto) -> None:
        shape = self._constant(_RECURRENT, _GUARDING_SHAPES[operator(node)], TensorProto.INT64)
        node.input[0] = self._add(_RECURRENT, "Reshape", node.input[0], shape)

    def check_operands(self, node: onnx.NodeProto) -> None:
        """Einsum aborts where it transposes an empty tensor. Div fails properly on 0 / 0."""
        for index, operand in enumerate(node.input):
            size = self._add(_EINSUM, "Size", operand)
            one = self._add(_EINSUM, "Div", size, size)
            shape = self._add(_EINSUM, "Mul", self._add(_EINSUM, "Shape", operand), one)
            node.input[index] = self._add(_EINSUM, "Reshape", operand, shape)

    def avoid_minus_one(self, node: onnx.NodeProto, dtype: int) -> None:
        """The processor traps on the lowest integer over -1. So a / -1 becomes -a / 1."""
        minus_one = self._constant(_DIVISION, -1, dtype)
        is_minus_one = self._add(_DIVISION, "Equal", node.input[1], minus_one)
        flag = self._add(_DIVISION, "Cast", is_minus_one, to=dtype)
        twice = self._add(_DIVISION, "Add", flag, flag)
        sign = self._add(_DIVISION, "Sub", self._constant(_DIVISION, 1, dtype), twice)
        node.input[:] = [self._add(_DIVISION, "Mul", operand, sign) for operand in node.input]

    def _constant(self, prefix: str, value: object, dtype: int) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(dtype))
        return self._add(prefix, "Constant", value=numpy_helper.from_array(array))

    def _add(self, prefix: str, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{prefix}{self._number}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name


def guarded(onnx_bytes: bytes) -> bytes:
    model = onnx.ModelProto.FromString(onnx_bytes)
    numbers = itertools.count()
    has_changed = False
    graphs = list(all_graphs(model.graph))
    for graph, integer_types in zip(graphs, _integer_types(model), strict=True):
        for index, node in reversed(list(enumerate(graph.node))):
            guard = _Guard(next(numbers))
            op = operator(node)
            if op in _GUARDING_SHAPES and node.input:
                guard.check_steps_and_rows(node)
            elif op == "Einsum":
                guard.check_operands(node)
            elif op == "Div" and len(node.input) == 2 and node.output[0] in integer_types:
                guard.avoid_minus_one(node, integer_types[node.output[0]])
            for added in reversed(guard.nodes):
                graph.node.insert(index, added)
                has_changed = True
            # These crash where a last input is left out by an empty name.
            while node.op_type in ("DFT", "STFT") and node.input and not node.input[-1]:
                del node.input[-1]
                has_changed = True
    return model.SerializeToString() if has_changed else onnx_bytes


def _integer_types(model: onnx.ModelProto) -> list[dict[str, int]]:
    """For each of its graphs, the results whose type can overflow in a division."""
    if any(operator(node) == "Div" for node in all_nodes(model.graph)):
        with suppress(shape_inference.InferenceError):  # ONNX Runtime will judge such a graph
            model = shape_inference.infer_shapes(model)
    return [
        {
            value.name: value.type.tensor_type.elem_type
            for value in (*graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type in _OVERFLOWING_TYPES
        }
        for graph in all_graphs(model.graph)
    ]
