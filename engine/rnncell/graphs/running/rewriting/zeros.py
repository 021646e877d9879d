"""Finds recurrent nodes whose first state is a tensor of zeros that each call makes anew.

PyTorch's exporters write about seven nodes for it, which are a fifth of a short call. A recurrent
node that is given no state begins at zero too.
"""

from collections.abc import Iterator

import onnx
from onnx import numpy_helper

from rnncell.graphs.analysis.structure import (
    RECURRENT_OPERATORS,
    in_order,
    operator,
    reachable,
    reads,
    stored_tensors,
)

_STATE_PLACES = (5, 6)  # among a recurrent node's inputs
_PARTS_OF_FIRST_INPUT = ("Slice", "Split", "Gather", "Squeeze", "Unsqueeze", "Identity")


def without_zero_states(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without those states and the nodes that made them, or `model` if it has none."""
    zeros = _made_zeros(model.graph)
    if not any(_zero_states(model.graph, zeros)):
        return model
    lean = onnx.ModelProto()
    lean.CopyFrom(model)
    graph = lean.graph
    for node, place in _zero_states(graph, zeros):
        node.input[place] = ""

    sources = {name: list(reads(node)) for node in graph.node for name in node.output if name}
    needed = reachable([value.name for value in graph.output], sources)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    return lean


def _zero_states(graph: onnx.GraphProto, zeros: set[str]) -> Iterator[tuple[onnx.NodeProto, int]]:
    for node in graph.node:
        if operator(node) in RECURRENT_OPERATORS:
            for place, name in enumerate(node.input):
                if place in _STATE_PLACES and name in zeros:
                    yield node, place


def _made_zeros(graph: onnx.GraphProto) -> set[str]:
    stored = stored_tensors(graph)
    zeros: set[str] = set()
    for node in in_order(graph.node):
        op = operator(node)
        source = node.input[0] if node.input else ""
        if op == "ConstantOfShape":
            is_zero = all(_is_zero(value.t) for value in node.attribute)  # zero by default
        elif op == "Expand" and source in stored:
            is_zero = _is_zero(stored[source])
        else:
            is_zero = op in _PARTS_OF_FIRST_INPUT and source in zeros
        if is_zero:
            zeros.update(filter(None, node.output))
    return zeros


def _is_zero(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type == onnx.TensorProto.FLOAT and not numpy_helper.to_array(tensor).any()
