"""Rewrites the nodes on which ONNX Runtime would end the process."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rnncell.graphs.analysis.structure import all_graphs, operator

GUARD = "rnncell/guard/"  # begins the name of each node and tensor that is added

# These abort on an empty batch, and GRU on no steps too. A Reshape to such a shape changes nothing
# and copies nothing, but it fails properly if a size that it keeps (0) is zero.
_GUARDING_SHAPES = {
    "LSTM": (-1, 0, 0),
    "com.microsoft.DynamicQuantizeLSTM": (-1, 0, 0),
    "GRU": (0, 0, -1),
}


def guarded(onnx_bytes: bytes) -> bytes:
    model = onnx.ModelProto.FromString(onnx_bytes)
    numbers = itertools.count()
    has_changed = False
    for graph in list(all_graphs(model.graph)):
        for index, node in reversed(list(enumerate(graph.node))):
            if operator(node) in _GUARDING_SHAPES and node.input:
                _insert_guard(graph, index, f"{GUARD}{next(numbers)}")
                has_changed = True
            # These crash where a last input is left out by an empty name.
            while node.op_type in ("DFT", "STFT") and node.input and not node.input[-1]:
                del node.input[-1]
                has_changed = True
    return model.SerializeToString() if has_changed else onnx_bytes


def _insert_guard(graph: onnx.GraphProto, index: int, name: str) -> None:
    node = graph.node[index]
    shape = numpy_helper.from_array(np.array(_GUARDING_SHAPES[operator(node)], np.int64))
    constant = helper.make_node("Constant", [], [f"{name}/shape"], value=shape)
    reshape = helper.make_node("Reshape", [node.input[0], f"{name}/shape"], [name], name)
    node.input[0] = name
    graph.node.insert(index, reshape)
    graph.node.insert(index, constant)
