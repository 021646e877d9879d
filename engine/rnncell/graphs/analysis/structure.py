"""Walking over a graph, and over the branches and loop bodies within it."""

import graphlib
from collections.abc import Iterable, Iterator, Sequence

import onnx

from rnncell.errors import ModelFileError

RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")


def operator(node: onnx.NodeProto) -> str:
    """With its domain, unless that is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def label(node: onnx.NodeProto) -> str:
    """A node, for a message."""
    name = node.name or next(filter(None, node.output), "")
    return f"node {name!r:.200} ({operator(node):.100})"


def subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield attribute.g


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the branches and loop bodies within it at any depth."""
    yield graph
    for subgraph in subgraphs(graph.node):
        yield from all_graphs(subgraph)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for each in all_graphs(graph):
        yield from each.node


def all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Initializers, and the tensors in attributes."""
    for each in all_graphs(graph):
        yield from each.initializer
        sparse = list(each.sparse_initializer)
        for node in each.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                if attribute.HasField("sparse_tensor"):
                    sparse.append(attribute.sparse_tensor)
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Its own initializers and the tensors of its Constant nodes, by name."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if operator(node) == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
    return tensors


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and all that the graphs within it read."""
    yield from filter(None, node.input)
    for subgraph in subgraphs([node]):
        yield from (value.name for value in subgraph.output)
        for inner in subgraph.node:
            yield from reads(inner)


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each node after those whose results it reads. Not every exporter writes them so."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = {
        index: [producers[name] for name in reads(node) if name in producers]
        for index, node in enumerate(nodes)
    }
    if all(source < index for index, each in sources.items() for source in each):
        return list(nodes)
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise ModelFileError(f"the graph is damaged: {label(node)} needs its own result") from None


def reachable(starts: Iterable[str], edges: dict[str, list[str]]) -> set[str]:
    """The starts, and all that edges lead to from them."""
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        for name in edges.get(waiting.pop(), ()):
            if name not in seen:
                seen.add(name)
                waiting.append(name)
    return seen
