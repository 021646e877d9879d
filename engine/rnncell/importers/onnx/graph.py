"""An ONNX graph in plain Python, with whatever does not depend on its inputs worked out."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from rnncell.graphs.analysis.structure import all_graphs
from rnncell.graphs.tracing.evaluation import evaluate
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody, Node, read_graph, standard_opset
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Arrays, Draft


class GraphInput(NamedTuple):
    name: str
    dims: tuple[int | None, ...]  # None where the size is open
    is_integer: bool


class FoldedGraph:
    """`model` comes from `files.load_model`, so a name means one tensor, in whatever branch."""

    def __init__(self, model: onnx.ModelProto, budget: SizeBudget) -> None:
        self.budget = budget
        self.opset = standard_opset(model.opset_import)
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
        self.drafts: dict[int, Draft] = {}  # of recurrent nodes, by their ids, once converted
        self._producers: dict[str, Node] = {}  # the folded nodes too
        self._body = read_graph(model.graph)  # which keeps the nodes, and so their ids
        self.nodes = self.fold(self._body)

    def fold(self, body: GraphBody) -> list[Node]:
        """The nodes that are left to run. The others' results join `constants`."""
        left = []
        for node in body.nodes:
            self._producers |= dict.fromkeys(node.outputs, node)
            is_new = not self._knows(node.outputs)  # each trace folds a branch anew
            if is_new and self._knows(node.reads()):
                with suppress(NotTraceable):
                    self.constants |= self.evaluate(node, self.constants, self.budget)
            if not self._knows(node.outputs):
                left.append(node)
        return left

    def evaluate(self, node: Node, values: Mapping[str, Array], budget: SizeBudget) -> Arrays:
        def pay(count: int) -> None:
            budget.spend(tensor_bytes([count]), f"the result of {node}")

        return evaluate(node, values, self.opset, pay)

    def _knows(self, names: Iterable[str]) -> bool:
        return all(name in self.constants for name in names if name)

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


def _input(value: onnx.ValueInfoProto) -> GraphInput:
    tensor = value.type.tensor_type
    dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return GraphInput(value.name, dims, is_integer(tensor.elem_type))


def is_integer(element_type: int) -> bool:
    return "INT" in onnx.TensorProto.DataType.Name(element_type)
