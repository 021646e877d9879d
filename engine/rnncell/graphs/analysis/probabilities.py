"""Whether an output holds probabilities, and so is no logits. They need not add up to 1."""

from collections import defaultdict
from collections.abc import Iterator

import onnx

from rnncell.graphs.analysis.structure import all_graphs, all_nodes, operator, reachable, subgraphs

_GIVE_PROBABILITIES = {"Softmax", "Exp"}
# The numbers of their result come from their first input alone.
_FROM_FIRST_INPUT = {
    *("Cast", "CastLike", "Clip", "ConcatFromSequence", "Dropout", "Expand", "Flatten", "Gather"),
    *("GatherElements", "GatherND", "Identity", "Pow", "ReduceMean", "ReduceSum", "Reshape"),
    *("SequenceAt", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
# These join, mix, mask or renormalize probabilities, if all their inputs are such or are constant.
_FROM_ALL_INPUTS = {"Add", "Concat", "Div", "Max", "Mean", "Min", "Mul", "SequenceConstruct", "Sum"}
_CONSTANTS = {"Constant", "ConstantOfShape", "SequenceEmpty"}


def holds_probabilities(graph: onnx.GraphProto, output: str) -> bool:
    """Whether every way back from the output ends at a softmax, an exponential or a constant."""
    probabilities = set()
    constants = {tensor.name for each in all_graphs(graph) for tensor in each.initializer}
    sources = defaultdict(list)
    for node in all_nodes(graph):
        if operator(node) in _GIVE_PROBABILITIES:
            probabilities.update(node.output)
        elif operator(node) in _CONSTANTS:
            constants.update(node.output)
        for name, source in _links(node):
            sources[name].append(source)

    ends = reachable([output], sources) - sources.keys() - constants
    return bool(ends) and ends <= probabilities


def _links(node: onnx.NodeProto) -> Iterator[tuple[str, str]]:
    """Each value that this node passes probabilities on to, with the value that they come from."""
    for name in node.output:
        for source in _passed_inputs(node):
            yield name, source
    for body in subgraphs([node]):
        yield from _links_of_body(node, body)


def _passed_inputs(node: onnx.NodeProto) -> list[str]:
    """Most operators have none."""
    inputs = list(node.input)
    if operator(node) in _FROM_FIRST_INPUT:
        return inputs[:1]
    if operator(node) == "Where":
        return inputs[1:]
    if operator(node) == "SequenceInsert":
        return inputs[:2]
    return inputs if operator(node) in _FROM_ALL_INPUTS else []


def _links_of_body(node: onnx.NodeProto, body: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """Into and out of a branch of an If, or the body of a Loop or a Scan."""
    inputs = [value.name for value in body.input]
    outputs = [value.name for value in body.output]
    given = list(node.input)
    if operator(node) == "Loop":  # its counter and its condition come first
        inputs, outputs, given = inputs[2:], outputs[1:], given[2:]
    scanned = sum(each.i for each in node.attribute if each.name == "num_scan_inputs")
    carried = inputs[: len(inputs) - scanned]

    yield from zip(node.output, outputs, strict=False)
    yield from zip(inputs, given, strict=False)
    yield from zip(carried, outputs, strict=False)
