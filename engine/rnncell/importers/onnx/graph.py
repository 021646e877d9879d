"""An ONNX graph in plain Python, with whatever does not depend on its inputs worked out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from rnncell.graphs.analysis.structure import all_graphs
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.onnx import sizes
from rnncell.importers.source import Array, Arrays, Draft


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

    def reads(self) -> Iterator[str]:
        """Its inputs, and all that the graphs within it read."""
        yield from filter(None, self.inputs)
        for value in self.attributes.values():
            if isinstance(value, onnx.GraphProto):
                yield from (each.name for each in value.output)
                for inner in value.node:
                    yield from _node(inner).reads()

    def result_size(self, values: Mapping[str, Array]) -> int:
        inputs = [values[name] for name in self.inputs if name]
        return sizes.result_size(self.op, inputs, self.attributes)


class GraphInput(NamedTuple):
    name: str
    dims: tuple[int | None, ...]  # None where the size is open
    is_integer: bool


class FoldedGraph:
    """`model` comes from `files.load_model`, so a name means one tensor, in whatever branch."""

    def __init__(self, model: onnx.ModelProto, budget: SizeBudget) -> None:
        self.budget = budget
        self.opset = max(each.version for each in model.opset_import if _is_standard(each.domain))
        self.initializers = {
            tensor.name: numpy_helper.to_array(tensor)
            for graph in all_graphs(model.graph)
            for tensor in graph.initializer
        }
        self.constants = dict(self.initializers)
        self.inputs = [
            _input(each) for each in model.graph.input if each.name not in self.constants
        ]
        self.outputs = [each.name for each in model.graph.output]
        self._producers: dict[str, OnnxNode] = {}  # the folded nodes too
        self.nodes = self.fold(model.graph)

    def fold(self, graph: onnx.GraphProto) -> list[OnnxNode]:
        """The nodes that are left to run. The others' results join `constants`."""
        outputs = [each.name for each in graph.output]
        left = []
        for node in needed([_node(each) for each in graph.node], outputs):
            self._producers |= dict.fromkeys(node.outputs, node)
            can_run = node.op in sizes.EVALUATED and "sparse_value" not in node.attributes
            if not can_run or any(name not in self.constants for name in node.reads()):
                left.append(node)
            elif node.outputs[0] not in self.constants:  # each trace folds a branch anew
                self.constants |= self.evaluate(node, self.constants, self.budget)
        return left

    def evaluate(
        self, node: OnnxNode, values: Mapping[str, Array], budget: SizeBudget | None = None
    ) -> Arrays:
        """The node's results. Without a budget, the caller must have checked their size."""
        assert node.proto
        if budget and node.op not in ("Shape", "Size"):
            budget.spend(tensor_bytes([node.result_size(values)]), f"the result of {node}")
        graph = helper.make_graph([node.proto], "", [], [])
        evaluator = ReferenceEvaluator(graph, {"": self.opset})
        names = [name for name in node.outputs if name]
        results = evaluator.run(names, {name: values[name] for name in node.inputs if name})
        return {name: np.asarray(result) for name, result in zip(names, results, strict=True)}

    def initializers_behind(self, names: Iterable[str]) -> set[str]:
        """The initializers that go into these tensors."""
        seen = set()
        waiting = [name for name in names if name]
        while waiting:
            name = waiting.pop()
            if name not in seen and name in self._producers:
                waiting.extend(self._producers[name].reads())
            seen.add(name)
        return seen & self.initializers.keys()


def needed(
    nodes: Sequence[OnnxNode], names: Iterable[str], shapes_count: bool = True
) -> list[OnnxNode]:
    """The nodes that lead to `names`, in order."""
    wanted = set(names) - {""}
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs) and (shapes_count or node.op != "Shape"):
            kept.append(node)
            wanted.update(node.reads())
    return kept[::-1]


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
