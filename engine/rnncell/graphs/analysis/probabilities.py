"""Whether an output holds probabilities, and so is no logits. They need not add up to 1."""

import onnx

from rnncell.graphs.analysis.structure import operator

_GIVE_PROBABILITIES = {"Softmax", "Exp"}
# The numbers of their result come from their first input alone.
_FROM_FIRST_INPUT = {
    *("Cast", "CastLike", "Clip", "Dropout", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Pow", "ReduceMean", "ReduceSum", "Reshape", "Slice", "Split"),
    *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# These join, mix, mask or renormalize probabilities, if all their inputs are such or are constant.
_FROM_ALL_INPUTS = {"Add", "Concat", "Div", "Max", "Mean", "Min", "Mul", "Sum"}
_CONSTANTS = {"Constant", "ConstantOfShape"}


def holds_probabilities(graph: onnx.GraphProto, output: str) -> bool:
    """Whether every way back from the output ends at a softmax, an exponential or a constant."""
    makers = {name: node for node in graph.node for name in node.output}
    seen = {tensor.name for tensor in graph.initializer}
    pending = [output]
    has_softmax = False
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        if name not in makers:  # an input of the graph
            return False
        node = makers[name]
        if operator(node) in _GIVE_PROBABILITIES:
            has_softmax = True
        elif operator(node) not in _CONSTANTS:
            sources = _sources(node)
            if not sources:
                return False
            pending += sources
    return has_softmax


def _sources(node: onnx.NodeProto) -> list[str]:
    """The inputs whose probabilities it passes on. Most operators have none."""
    if operator(node) in _FROM_FIRST_INPUT:
        return list(node.input[:1])
    if operator(node) == "Where":
        return list(node.input[1:])
    return list(node.input) if operator(node) in _FROM_ALL_INPUTS else []
