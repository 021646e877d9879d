"""Layers that exporters spell as several nodes, put together again."""

from typing import Any

from rnncell.graphs.tracing.nodes import Node, needed
from rnncell.importers.onnx.graph import FoldedGraph

# A pattern is (operator, pattern of each input ...), a number, or a name, which stands for one and
# the same tensor wherever it occurs. "_" is anything.
Pattern = tuple[Any, ...] | float | str


def _squares(x: Pattern) -> list[Pattern]:
    return [("Pow", x, 2.0), ("Mul", x, x)]


_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMS = [(floor, ("ReduceL2", "x"), "epsilon") for floor in ("Clip", "Max")]
_PATTERNS: dict[str, list[Pattern]] = {
    "Magnitude": [
        ("Sqrt", ("Add", *squares)) for squares in zip(_squares("x"), _squares("y"), strict=True)
    ],
    "L2Norm": [("Div", "x", n) for norm in _NORMS for n in (norm, ("Expand", norm, "_"))],
    "Standardize": [
        ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", square), "epsilon")))
        for square in _squares(_CENTRED)
    ],
}


def fused(graph: FoldedGraph) -> list[Node]:
    """The graph's nodes. A fused one takes x, then y or epsilon, and may have an `axis`."""
    producers = {name: node for node in graph.nodes for name in node.outputs if name}
    nodes = [_fused_node(node, graph, producers) for node in graph.nodes]
    return needed(nodes, graph.outputs)


def _fused_node(node: Node, graph: FoldedGraph, producers: dict[str, Node]) -> Node:
    """The node itself, unless a pattern ends in it."""
    for op, patterns in _PATTERNS.items():
        for pattern in patterns:
            match = _Match(graph, producers)
            if match.fits(pattern, node.outputs[0]):
                inputs = [match.names[key] for key in ("x", "y", "epsilon") if key in match.names]
                return Node(op, node.name, inputs, node.outputs, match.attributes)
    return node


class _Match:
    def __init__(self, graph: FoldedGraph, producers: dict[str, Node]) -> None:
        self._constants = graph.constants
        self._producers = producers
        self.names: dict[str, str] = {}
        self.attributes: dict[str, int] = {}

    def fits(self, pattern: Pattern, name: str) -> bool:
        if isinstance(pattern, str):
            return pattern == "_" or self.names.setdefault(pattern, name) == name
        if isinstance(pattern, float):
            return self._numbers(name) == [pattern]
        op, *operands = pattern
        node = self._producers.get(name)
        if node is None or node.op != op or len(node.inputs) < len(operands):
            return False
        rest = [each for each in node.inputs[len(operands) :] if each]
        if op.startswith("Reduce"):
            axes = self._numbers(rest.pop()) if rest else node.attributes.get("axes", [])
            if len(axes) != 1 or not node.attributes.get("keepdims", 1):
                return False
            if self.attributes.setdefault("axis", axes[0]) != axes[0]:
                return False
        return not rest and all(map(self.fits, operands, node.inputs, strict=False))

    def _numbers(self, name: str) -> list[Any]:
        return self._constants[name].ravel().tolist() if name in self._constants else []
