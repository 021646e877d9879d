"""A graph that is cut at its recurrent nodes: cells run those, and ONNX Runtime what lies between.

A *stage* is a session, or views in its place, and then the cells that wait for nothing later.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from rnncell.errors import TensorError
from rnncell.graphs.analysis.operators import RANDOM
from rnncell.graphs.analysis.structure import in_order, reachable, reads
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.running.sessions import Session
from rnncell.graphs.running.views import Views, as_views
from rnncell.model.signature import Array, Model

_CELL_INPUTS = {0: "x", 4: "lengths", 5: "h0", 6: "c0"}  # by their places among a node's inputs
_CELL_OUTPUTS = ("y", "h_n", "c_n")
# Cutting the graph at a node costs as much time as a cell saves on this many multiply-adds.
_LEAST_WORK = 1_000_000


class TooSmallError(Exception):
    """At these shapes the whole graph runs faster on ONNX Runtime."""


class CornerCaseError(Exception):
    """A cell would not give what ONNX Runtime gives, so the whole graph must run there."""


class _CellNode:
    def __init__(self, node: onnx.NodeProto, cell: Model) -> None:
        self._cell = cell
        places = dict(enumerate(node.input))
        self.inputs = {role: places[at] for at, role in _CELL_INPUTS.items() if places.get(at)}
        named = zip(_CELL_OUTPUTS, node.output, strict=False)
        self.outputs = {role: name for role, name in named if name}
        self._work_at = lru_cache(256)(lambda shape: cell.cost({"x": shape}).work)

    def work(self, tensors: Feeds) -> int:
        return self._work_at(tensors[self.inputs["x"]].shape)

    def run(self, tensors: Feeds) -> None:
        inputs = {role: tensors[name] for role, name in self.inputs.items()}
        if not inputs["x"].size:
            raise CornerCaseError
        try:
            results = self._cell.run(inputs)
        except TensorError:
            raise CornerCaseError from None
        # For an empty sequence, a cell keeps the initial state and ONNX Runtime gives zeros.
        if "lengths" in inputs and not inputs["lengths"].all():
            for state in results.keys() & {"h_n", "c_n"}:
                results[state][:, inputs["lengths"] == 0] = 0
        # A cell passes NaN on, and ONNX Runtime's gates turn it into a number.
        if np.count_nonzero(np.isfinite(results["h_n"])) < results["h_n"].size:
            raise CornerCaseError
        directions, batch, width = results["h_n"].shape
        results["y"] = results["y"].reshape(-1, batch, directions, width).swapaxes(1, 2)
        for role, name in self.outputs.items():
            tensors[name] = results[role]


class _Stage(NamedTuple):
    session: Session | Views | None
    inputs: list[str]
    outputs: list[str]
    cells: list[_CellNode]
    finished: list[str]  # the tensors that nothing reads after this stage


class StagedGraph:
    """`cells` has a cell for some top-level nodes, under the first result that each names."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Collection[str],
        cells: Mapping[str, Model],
        new_session: Callable[[bytes], Session],
        always_cut: bool,
    ) -> None:
        self._always_cut = always_cut
        self._stages = list(_Cutter(model, inputs, cells).stages(new_session))

    def run(
        self, feeds: Feeds, outputs: Sequence[str], options: onnxruntime.RunOptions | None
    ) -> list[Array]:
        tensors = dict(feeds)
        for stage in self._stages:
            if stage.session:
                inputs = {name: tensors[name] for name in stage.inputs}
                try:
                    results = stage.session.run(inputs, stage.outputs, options)
                except ValueError:  # of views. ONNX Runtime names the node
                    raise CornerCaseError from None
                tensors.update(zip(stage.outputs, results, strict=True))
            may_give_up = stage is self._stages[0] and not self._always_cut
            if may_give_up and all(cell.work(tensors) < _LEAST_WORK for cell in stage.cells):
                raise TooSmallError
            for cell in stage.cells:
                cell.run(tensors)
            for name in stage.finished:
                del tensors[name]
        return [tensors[name].copy() if name in feeds else tensors[name] for name in outputs]


class _Cutter:
    def __init__(
        self, model: onnx.ModelProto, inputs: Collection[str], cells: Mapping[str, Model]
    ) -> None:
        self._model = model
        self._types = {each.name: each for each in model.graph.input if each.name in inputs}
        self._nodes: list[onnx.NodeProto] = []  # those that stay on ONNX Runtime
        self._cells: list[tuple[int, _CellNode]] = []  # each with its stage
        # The first stage that can read a tensor. Constants have none: each stage makes its own.
        self._ready_at = dict.fromkeys(inputs, 0)
        self._read_until: dict[str, int] = {}  # the last stage that reads it
        self._given: dict[str, int] = {}  # the tensors that leave a session, and in which stage
        for node in in_order(model.graph.node):
            self._place(node, cells.get(next(filter(None, node.output), "")))
        self._count = 1 + max(self._ready_at.values())
        for value in model.graph.output:
            self._hand_over(value.name, self._count)

    def _place(self, node: onnx.NodeProto, cell: Model | None) -> None:
        sources = [name for name in reads(node) if name in self._ready_at]
        stage = max((self._ready_at[name] for name in sources), default=0)
        if cell:
            cell_node = _CellNode(node, cell)
            self._cells.append((stage, cell_node))
            for name in cell_node.inputs.values():
                self._hand_over(name, stage)
            for role, name in cell_node.outputs.items():
                self._ready_at[name] = stage + 1
                shape = [None] * (4 if role == "y" else 3)
                self._types[name] = helper.make_tensor_value_info(
                    name, onnx.TensorProto.FLOAT, shape
                )
            return
        self._nodes.append(node)
        for name in sources:
            if self._ready_at[name] < stage or name in self._types:
                self._hand_over(name, stage)
        if sources or node.op_type in RANDOM:
            self._ready_at |= dict.fromkeys(filter(None, node.output), stage)

    def _hand_over(self, name: str, reader: int) -> None:
        self._read_until[name] = max(reader, self._read_until.get(name, 0))
        if name not in self._types:  # so it is neither an input nor a cell's result
            self._given[name] = self._ready_at.get(name, 0)

    def stages(self, new_session: Callable[[bytes], Session]) -> Iterator[_Stage]:
        graph_outputs = {value.name for value in self._model.graph.output}
        for stage in range(self._count):
            outputs = [name for name, giver in self._given.items() if giver == stage]
            session: Session | Views | None = None
            inputs = []
            if outputs:
                model = self._model_that_gives(outputs)
                inputs = [value.name for value in model.graph.input]
                session = new_session(model.SerializeToString())
                for result in session.outputs:
                    if result.name in self._ready_at:
                        self._types[result.name] = _typed(result)
                if graph_outputs.isdisjoint(outputs):  # which must not share an input's memory
                    session = as_views(model.graph) or session
            cells = [cell for at, cell in self._cells if at == stage]
            finished = [name for name, last in self._read_until.items() if last == stage]
            yield _Stage(session, inputs, outputs, cells, finished)

    def _model_that_gives(self, outputs: list[str]) -> onnx.ModelProto:
        """From the tensors that earlier stages have handed over."""
        sources = {
            name: list(reads(node))
            for node in self._nodes
            for name in node.output
            if name and name not in self._types
        }
        needed = reachable(outputs, sources)
        graph = self._model.graph
        part = helper.make_graph(
            [node for node in self._nodes if needed.intersection(node.output) - self._types.keys()],
            graph.name,
            [value for name, value in self._types.items() if name in needed],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [tensor for tensor in graph.initializer if tensor.name in needed],
            sparse_initializer=[t for t in graph.sparse_initializer if t.values.name in needed],
        )
        ir_version = max(self._model.ir_version, 4)  # before it, weights had to be inputs too
        return helper.make_model(
            part, opset_imports=self._model.opset_import, ir_version=ir_version
        )


def _typed(result: onnxruntime.NodeArg) -> onnx.ValueInfoProto:
    """Only the number of axes is kept, since sizes that a file declares can be false."""
    type_name = result.type.removeprefix("tensor(").removesuffix(")").upper()
    shape = [None] * len(result.shape) if result.shape else None
    element_type = onnx.TensorProto.DataType.Value(type_name)
    return helper.make_tensor_value_info(result.name, element_type, shape)
