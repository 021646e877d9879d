"""An ONNX graph or function as plain Python: the nodes that it needs, in an order that runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from rnncell.graphs.tracing.limits import NotTraceable

STANDARD_DOMAINS = ("", "ai.onnx")

Attributes = Mapping[str, onnx.AttributeProto]


@dataclass
class Node:
    op: str  # with its domain, unless that is ONNX's own
    name: str
    inputs: list[str]  # "" where an optional one is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)  # a graph is a `Body`
    proto: onnx.NodeProto = field(default_factory=onnx.NodeProto)  # empty for a made-up node

    def __str__(self) -> str:
        return f"node {self.name!r:.200} ({self.op:.200})"

    def reads(self) -> Iterator[str]:
        """Its inputs, and what the graphs within it take from outside."""
        yield from filter(None, self.inputs)
        for value in self.attributes.values():
            if isinstance(value, Body):
                yield from value.outer_names


@dataclass
class Body:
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


def read_graph(graph: onnx.GraphProto, bound: Attributes | None = None) -> Body:
    """Inside a function, `bound` holds the attributes that the function was called with."""
    outputs = [value.name for value in graph.output]
    nodes = [_read_node(node, bound or {}) for node in graph.node]
    return Body(
        inputs=[value.name for value in graph.input],
        initializers={tensor.name: tensor for tensor in graph.initializer},
        nodes=needed(nodes, outputs),
        outputs=outputs,
    )


def read_function(function: onnx.FunctionProto, call: Node) -> Body:
    """The body for one call: with its attributes, and only the outputs that it names."""
    bound = {each.name: each for each in (*function.attribute_proto, *call.proto.attribute)}
    nodes = [_read_node(node, bound) for node in function.node]
    outputs = [own for own, name in zip(function.output, call.outputs, strict=False) if name]
    return Body(list(function.input), {}, needed(nodes, outputs), outputs)


def needed(nodes: Sequence[Node], names: Sequence[str]) -> list[Node]:
    """The nodes that lead to `names`. Each comes after those that it reads, else in given order."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    parents: dict[int, list[int]] = {}
    waiting = [makers[name] for name in names if name in makers]
    while waiting:
        index = waiting.pop()
        if index not in parents:
            parents[index] = [makers[name] for name in nodes[index].reads() if name in makers]
            waiting += parents[index]

    placed: dict[int, Node] = {}
    entered = set()
    waiting = sorted(parents, reverse=True)
    while waiting:
        index = waiting[-1]
        missing = [parent for parent in parents[index] if parent not in placed]
        if not missing:
            placed[waiting.pop()] = nodes[index]
        elif index in entered:
            raise NotTraceable(f"{nodes[index]} depends on its own result")
        else:
            entered.add(index)
            waiting += missing
    return list(placed.values())


def _read_node(given: onnx.NodeProto, bound: Attributes) -> Node:
    proto = _with_references_resolved(given, bound)
    is_standard = proto.domain in STANDARD_DOMAINS
    outputs = list(proto.output)
    return Node(
        op=proto.op_type if is_standard else f"{proto.domain}.{proto.op_type}",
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
