"""Where a graph's values go. Names must be unique, in all its branches together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

from rnncell.graphs.analysis import operators
from rnncell.graphs.analysis.structure import (
    RECURRENT_OPERATORS,
    all_nodes,
    label,
    operator,
    reachable,
    subgraphs,
)

_Edge = tuple[str, str]

# These pass their first input on, moved about.
_MOVING = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"),
    *("Slice", "Split", "Gather", "Pad"),
}
# These keep a trace of every input in its place, as a cell's gates do with its state.
_BLENDING = {"Concat", "Add", "Sub", "Mul"}
_INITIAL_STATES = slice(5, 7)  # among a recurrent node's inputs


class DataFlow:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._nodes = list(all_nodes(graph))
        self._effects = _by_source(edge for node in self._nodes for edge in _effects(node))
        self._carries = _by_source(edge for node in self._nodes for edge in _carries(node))

    def affected_by(self, name: str) -> set[str]:
        """The tensors whose values depend on this one's."""
        return reachable([name], self._effects)

    def carrying(self, name: str) -> set[str]:
        """The tensors that this one lives on in, the way that a state does."""
        return reachable([name], self._carries)

    def why_unsized(self, inputs: Iterable[str]) -> str | None:
        """Why a call's sizes or trip counts cannot be told from the shapes of these inputs."""
        varying = set(inputs)
        for node in self._nodes:
            if operator(node) in operators.RANDOM:
                varying.update(node.output)
            for body in subgraphs([node]):
                varying.update(value.name for value in body.input)
                if operator(node) == "Loop" and len(body.input) > 1:
                    varying.remove(body.input[1].name)  # the condition is true within the body
        varying = reachable(varying, self._effects)

        for node in self._nodes:
            if not operators.is_understood(node):
                return f"the sizes of the results of {label(node)} cannot be told beforehand"
            if operator(node) == "Loop" and _may_run_on(node, varying):
                return f"the trip count of {label(node)} depends on values"
            if varying.intersection(operators.sizing_inputs(node)):
                return f"the size of the result of {label(node)} depends on the inputs' values"
        return None


def _may_run_on(loop: onnx.NodeProto, varying: set[str]) -> bool:
    if not loop.input or not loop.input[0]:
        return True
    conditions = [value.name for body in subgraphs([loop]) for value in body.output[:1]]
    return bool(varying.intersection([*loop.input[:2], *conditions]))


def _by_source(edges: Iterable[_Edge]) -> dict[str, list[str]]:
    targets = defaultdict(list)
    for source, target in edges:
        if source and target:
            targets[source].append(target)
    return targets


def _through(node: onnx.NodeProto, sources: Iterable[str], targets: list[str]) -> Iterator[_Edge]:
    """From each source to each target, by way of one name, so that the edges stay few."""
    hub = f"\0{next(filter(None, node.output), '')}"
    yield from ((source, hub) for source in sources)
    yield from ((hub, target) for target in targets)


def _from_branches(node: onnx.NodeProto) -> Iterator[_Edge]:
    for branch in subgraphs([node]):
        yield from zip((value.name for value in branch.output), node.output, strict=False)


def _effects(node: onnx.NodeProto) -> Iterator[_Edge]:
    op = operator(node)
    if op in ("Shape", "Size"):
        return
    sources = list(node.input[:1] if op == "CastLike" else node.input)
    targets = list(node.output)
    if op == "If":
        yield from _from_branches(node)
    else:
        for body in subgraphs([node]):
            sources += [value.name for value in body.output]
            carried = body.input[2:] if op == "Loop" else body.input
            targets += [value.name for value in carried]
    yield from _through(node, sources, targets)


def _carries(node: onnx.NodeProto) -> Iterator[_Edge]:
    op = operator(node)
    if op == "If":
        yield from _from_branches(node)
    elif op in RECURRENT_OPERATORS:
        yield from zip(node.input[_INITIAL_STATES], node.output[1:], strict=False)
    elif op in _MOVING:
        yield from _through(node, node.input[:1], list(node.output))
    elif op in _BLENDING or op == "ScatterND":
        yield from _through(node, node.input, list(node.output))
