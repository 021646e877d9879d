"""An ONNX graph or function as plain Python: the nodes that it needs, in an order that runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from rnncell.graphs.analysis import structure

Attributes = Mapping[str, onnx.AttributeProto]


@dataclass
class Node:
    op: str  # with its domain, unless that is ONNX's own
    name: str
    inputs: list[str]  # "" where an optional one is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)  # a graph is a `GraphBody`
    proto: onnx.NodeProto = field(default_factory=onnx.NodeProto)  # empty for a made-up node

    def __str__(self) -> str:
        return f"node {self.name!r:.200} ({self.op:.200})"

    def reads(self) -> Iterator[str]:
        """Its inputs, and what the graphs within it take from outside."""
        yield from filter(None, self.inputs)
        for value in self.attributes.values():
            if isinstance(value, GraphBody):
                yield from value.outer_names


@dataclass
class GraphBody:
    """A model's graph, a branch, a loop's body or a function's."""

    inputs: list[str]
    initializers: dict[str, onnx.TensorProto]
    nodes: list[Node]
    outputs: list[str]

    @cached_property
    def read_names(self) -> set[str]:
        return {name for node in self.nodes for name in node.reads()} | set(self.outputs)

    @cached_property
    def outer_names(self) -> list[str]:
        """What it reads from the graphs around it."""
        made = {name for node in self.nodes for name in node.outputs}
        return sorted(self.read_names - made - set(self.inputs) - self.initializers.keys())


def read_graph(graph: onnx.GraphProto, bound: Attributes | None = None) -> GraphBody:
    """Inside a function, `bound` holds the attributes that the function was called with."""
    outputs = [value.name for value in graph.output]
    nodes = [_read_node(node, bound or {}) for node in structure.in_order(graph.node)]
    return GraphBody(
        inputs=[value.name for value in graph.input],
        initializers={tensor.name: tensor for tensor in graph.initializer},
        nodes=needed(nodes, outputs),
        outputs=outputs,
    )


def read_function(function: onnx.FunctionProto, call: Node) -> GraphBody:
    """The body for one call: with its attributes, and only the outputs that it names."""
    bound = {each.name: each for each in (*function.attribute_proto, *call.proto.attribute)}
    nodes = [_read_node(node, bound) for node in structure.in_order(function.node)]
    outputs = [own for own, name in zip(function.output, call.outputs, strict=False) if name]
    return GraphBody(list(function.input), {}, needed(nodes, outputs), outputs)


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    """The version of ONNX's own operators, or 0 if none of them is imported."""
    return max((each.version for each in imports if each.domain in ("", "ai.onnx")), default=0)


def needed(nodes: Sequence[Node], names: Iterable[str], shapes_count: bool = True) -> list[Node]:
    """Those of some sorted nodes that lead to `names`."""
    wanted = set(names) - {""}
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs) and (shapes_count or node.op != "Shape"):
            kept.append(node)
            wanted.update(node.reads())
    return kept[::-1]


def _read_node(given: onnx.NodeProto, bound: Attributes) -> Node:
    proto = _with_references_resolved(given, bound)
    outputs = list(proto.output)
    return Node(
        op=structure.operator(proto),
        name=proto.name or next(filter(None, outputs), ""),
        inputs=list(proto.input),
        outputs=outputs,
        attributes={
            each.name: _decoded(helper.get_attribute_value(each), bound) for each in proto.attribute
        },
        proto=proto,
    )


def _with_references_resolved(proto: onnx.NodeProto, bound: Attributes) -> onnx.NodeProto:
    """A function's node may take an attribute from the call. Without one there, it has none."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    resolved = onnx.NodeProto()
    resolved.CopyFrom(proto)
    del resolved.attribute[:]
    for attribute in proto.attribute:
        source = bound.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _decoded(value: Any, bound: Attributes) -> Any:
    if isinstance(value, list):
        return [_decoded(each, bound) for each in value]
    if isinstance(value, onnx.GraphProto):
        return read_graph(value, bound)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
