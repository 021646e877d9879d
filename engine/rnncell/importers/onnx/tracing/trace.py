"""One run of a graph on tags, at fixed sizes, which ends in the draft of a cell or a refusal.

Every tensor of the run is of one of two kinds. A *tagged* one comes from x or a state input, and
holds tags. A *known* one holds real values: it is a constant, or comes from sizes and lengths.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.graphs.tracing.evaluation import evaluate
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import Node
from rnncell.importers.drafts.chain import LayerChain
from rnncell.importers.limits import SizeBudget
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.graph import FoldedGraph, GraphInput
from rnncell.importers.onnx.tracing import moves
from rnncell.importers.onnx.tracing.call import NodeCall
from rnncell.importers.onnx.tracing.layers import LAYERS, embedding
from rnncell.importers.onnx.tracing.outputs import check_outputs
from rnncell.importers.onnx.tracing.stack import RecurrentNodes
from rnncell.importers.onnx.tracing.tags import TagLimits, TagTracker
from rnncell.importers.source import Array, Arrays, Draft


class InputRoles(NamedTuple):
    x: GraphInput
    lengths: GraphInput | None
    states: list[GraphInput]


class TrialSizes(NamedTuple):
    steps: int
    batch: int
    padding: int  # the steps that even the longest sequence lacks, where there are lengths

    @property
    def lengths(self) -> Array:
        """All different and not sorted, so that it shows what a graph does with them."""
        longest_first = self.steps - self.padding - np.arange(self.batch)
        lengths: Array = np.roll(longest_first, 1).clip(1)
        return lengths


class Trace:
    """`axes` says what x's first axes are: "tn", "nt", "t" or "n". The rest are its features."""

    def __init__(
        self, graph: FoldedGraph, inputs: InputRoles, axes: str, sizes: TrialSizes
    ) -> None:
        self._graph = graph
        self._inputs = inputs
        self._batch_first = axes == "nt"
        self._has_open_sizes = None in inputs.x.dims
        self._budget = SizeBudget(graph.budget.file_bytes)  # for the known tensors
        self._known = dict(graph.constants)
        self._tagged: Arrays = {}
        self._casts_x_to_ids = False
        self.nodes_run = 0

        frame_shape = [size or 0 for size in inputs.x.dims[len(axes) :]]
        chain = LayerChain(math.prod(frame_shape), graph.budget.file_bytes)
        self._limits = TagLimits(graph.budget.file_bytes)
        self._tracker = TagTracker(sizes.steps, sizes.batch, chain, self._limits)
        self._tag_x(axes, frame_shape)
        state_tags = self._tag_states()
        lengths = None
        if inputs.lengths:
            lengths = sizes.lengths
            self._known[inputs.lengths.name] = lengths
        self.stack = RecurrentNodes(graph, self._tracker, lengths, state_tags)

    def run(self, nodes: Sequence[Node], outputs: Sequence[str]) -> Draft:
        last_reader = {name: node for node in nodes for name in node.reads()}
        for node in nodes:
            self._run_node(node)
            for name in node.reads():  # tags are large, so they go as soon as they can
                if last_reader[name] is node and name not in outputs:
                    self._tagged.pop(name, None)

        output_tags = {name: self._tagged.get(name) for name in outputs}
        check_outputs(output_tags, self._tracker, self.stack, self._batch_first)
        chain = self._tracker.chain
        has_embedding = bool(chain.before) and chain.before[0]["type"] == "embedding"
        if self._casts_x_to_ids and not has_embedding:
            raise ModelFileError("it casts its input to integers, and has no embedding")
        if self._inputs.lengths and self._tracker.lengths is None:
            raise ModelFileError(
                f"its recurrent nodes do not take the input {self._inputs.lengths.name!r} as "
                "sequence_lens, and a cell has no other use for it"
            )
        return chain.draft(self._batch_first)

    def _tag_x(self, axes: str, frame_shape: list[int]) -> None:
        sizes = {"t": self._tracker.steps, "n": self._tracker.batch}
        tags = self._tracker.current.tags.reshape(sizes["t"], sizes["n"], -1)
        if self._batch_first:
            tags = tags.swapaxes(0, 1)
        shape = [sizes[axis] for axis in axes] + frame_shape
        self._store(self._inputs.x.name, tags.reshape(shape))

    def _tag_states(self) -> Array:
        """Returns all their tags. An open axis of a state can only be the batch."""
        all_tags = np.empty(0, int)
        for state in self._inputs.states:
            shape = tuple(size or self._tracker.batch for size in state.dims)
            tags = self._tracker.new_tags(shape)
            self._store(state.name, tags)
            all_tags = np.append(all_tags, tags)
        return all_tags

    def _store(self, name: str, tags: Array) -> None:
        self._tagged[name] = tags
        held = sum(each.size for each in self._tagged.values())
        self._limits.add_tensor(tags.size, held)

    def _run_node(self, node: Node) -> None:
        self.nodes_run += 1
        call = NodeCall(node, self._graph.opset, self._tracker, self._tagged, self._known)
        try:
            if node.op == "If":
                self._take_branch(call)
            elif self._gives_known(call):
                self._compute_known(call)
            else:
                for name, tags in zip(node.outputs, self._result_tags(call), strict=False):
                    if name:
                        self._store(name, tags)
        except (ModelFileError, NotTraceable) as error:
            raise ModelFileError(f"{node}: {error}") from None
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise ModelFileError(f"{node} does not fit its inputs: {error!s:.300}") from error

    def _take_branch(self, call: NodeCall) -> None:
        """The condition must be known. Exporters ask whether an axis has size 1, to squeeze it."""
        condition = call.constant(0).item()
        branch = call.attribute("then_branch" if condition else "else_branch")
        nodes = self._graph.fold(branch)
        self._known |= self._graph.constants
        for node in nodes:
            self._run_node(node)
        for name, result in zip(call.node.outputs, branch.outputs, strict=True):
            if result in self._tagged:
                self._store(name, self._tagged[result])
            else:
                self._known[name] = self._known[result]
        for node in nodes:
            for name in node.outputs:
                self._tagged.pop(name, None)

    def _gives_known(self, call: NodeCall) -> bool:
        op = call.node.op
        if op in ("Shape", "Size"):
            return True
        if op == "CastLike":  # which takes only the type of its second input
            return not call.is_tagged(0)
        takes_tags = any(name in self._tagged for name in call.node.inputs)
        return op in moves.SIZE_ARITHMETIC and not takes_tags

    def _compute_known(self, call: NodeCall) -> None:
        node = call.node
        if node.op in moves.CUTS and (self._has_open_sizes or self._inputs.lengths):
            moves.check_lookup(call, is_from_file=node.inputs[0] in self._graph.constants)
        values = {}
        for name in filter(None, node.inputs):
            if name in self._tagged:  # only its shape and its type matter
                values[name] = np.broadcast_to(np.float32(0), self._tagged[name].shape)
            else:
                values[name] = self._known[name]
        self._known |= self._graph.evaluate(node, values, self._budget)

    def _result_tags(self, call: NodeCall) -> list[Array]:
        """The tags of the node's outputs. A node that computes also joins the chain."""
        op = call.node.op
        if op == "Gather" and call.is_tagged(1):
            return [embedding(call)]
        if op in moves.MOVES:
            return self._move(call)
        if op == "Cast":
            self._casts_x_to_ids |= moves.casts_x_to_ids(call)
            return [call.tags()]
        if op == "Dropout":
            if call.optional(2):
                raise ModelFileError("it is in training mode")
            return [call.tags()]
        if op in recurrent.OPERATORS:
            return self.stack.add(call)
        if op in LAYERS:
            return [LAYERS[op](call)]
        raise ModelFileError("a cell has no layer that does this")

    def _move(self, call: NodeCall) -> list[Array]:
        """The operator moves the tags as it would move values."""
        operands = moves.move_operands(call)
        if call.node.op == "Slice" and self._has_open_sizes:
            moves.check_slice(call)
        if call.node.op == "Split" and self._has_open_sizes:
            moves.check_split(call)
        results = list(
            evaluate(call.node, operands, call.opset, self._limits.check_tensor).values()
        )
        if any(tags.size == 0 for tags in results):  # which a longer input might fill
            raise ModelFileError(moves.TAKES_A_PART)
        return results
