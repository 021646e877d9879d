"""Whether an output holds probabilities, and so is no logits."""

import onnx

from rnncell.graphs.analysis.structure import operator

# These only pick or move the numbers of their first input.
_KEEP_NUMBERS = {
    *("Cast", "Dropout", "Flatten", "Gather", "Identity"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


def ends_in_softmax(graph: onnx.GraphProto, output: str) -> bool:
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(output)
    while node is not None and operator(node) in _KEEP_NUMBERS:
        node = makers.get(node.input[0])
    if node is not None and operator(node) == "Exp":
        inner = makers.get(node.input[0])
        return inner is not None and operator(inner) == "LogSoftmax"
    return node is not None and operator(node) == "Softmax"
