"""An ONNX graph in plain Python, with whatever does not depend on its inputs worked out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rnncell.importers.source import Array, Arrays, Draft

_NOT_CONSTANT = ("Random", "Multinomial", "Bernoulli", "If", "Loop", "Scan", "LSTM", "GRU", "RNN")


@dataclass
class OnnxNode:
    op: str  # with its domain, unless that is ONNX's own
    name: str
    inputs: list[str]  # "" where an optional one is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    proto: onnx.NodeProto | None = None  # None for a fused node
    part: Draft | None = None  # a recurrent node's weights, once they are converted

    def __str__(self) -> str:
        return f"node {self.name!r:.200} ({self.op})"


class GraphInput(NamedTuple):
    name: str
    dims: tuple[int | None, ...]  # None where the size is open
    is_integer: bool


class FoldedGraph:
    def __init__(self, model: onnx.ModelProto) -> None:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        self.opset = max(each.version for each in model.opset_import if _is_standard(each.domain))
        self.initializers = dict(_initializers(model.graph))
        self.constants = dict(self.initializers)
        self.inputs = [
            _input(each) for each in model.graph.input if each.name not in self.constants
        ]
        self.outputs = [each.name for each in model.graph.output]
        self.nodes = self.folded(model.graph)

    def folded(self, graph: onnx.GraphProto) -> list[OnnxNode]:
        """The nodes that depend on an input. The others' results join `constants`."""
        nodes = []
        for node in needed(list(map(_node, graph.node)), [each.name for each in graph.output]):
            is_pure = "." not in node.op and not node.op.startswith(_NOT_CONSTANT)
            if is_pure and all(name in self.constants for name in node.inputs if name):
                self.constants |= self.evaluate(node, self.constants)
            else:
                nodes.append(node)
        return nodes

    def evaluate(self, node: OnnxNode, values: Mapping[str, Array]) -> Arrays:
        assert node.proto
        evaluator = ReferenceEvaluator(
            helper.make_graph([node.proto], "", [], []), {"": self.opset}
        )
        names = [name for name in node.outputs if name]
        results = evaluator.run(names, {name: values[name] for name in node.inputs if name})
        return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}


def needed(
    nodes: Sequence[OnnxNode], names: Iterable[str], shapes_count: bool = True
) -> list[OnnxNode]:
    """The nodes that lead to `names`, in order."""
    wanted, kept = set(names) - {""}, []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs) and (shapes_count or node.op != "Shape"):
            kept.append(node)
            wanted.update(filter(None, _reads(node)))
    return kept[::-1]


def _reads(node: OnnxNode) -> Iterator[str]:
    """Its inputs, and what the graphs within it take from outside."""
    yield from node.inputs
    for value in node.attributes.values():
        if isinstance(value, onnx.GraphProto):
            yield from (each.name for each in value.output)
            yield from (name for inner in value.node for name in _reads(_node(inner)))


def _is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def _node(proto: onnx.NodeProto) -> OnnxNode:
    return OnnxNode(
        proto.op_type if _is_standard(proto.domain) else f"{proto.domain}.{proto.op_type}",
        proto.name or next(filter(None, proto.output), ""),
        list(proto.input),
        list(proto.output),
        {each.name: _decoded(helper.get_attribute_value(each)) for each in proto.attribute},
        proto,
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value


def _input(value: onnx.ValueInfoProto) -> GraphInput:
    tensor = value.type.tensor_type
    dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return GraphInput(value.name, dims, is_integer(tensor.elem_type))


def is_integer(element_type: int) -> bool:
    return "INT" in onnx.TensorProto.DataType.Name(element_type)


def _initializers(graph: onnx.GraphProto) -> Iterator[tuple[str, Array]]:
    """Those of the graphs within it too: names are unique in a model."""
    for tensor in graph.initializer:
        yield tensor.name, numpy_helper.to_array(tensor)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _initializers(attribute.g)
