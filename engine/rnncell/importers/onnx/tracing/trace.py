"""One run of a graph on tags, at fixed sizes, which ends in the draft of a cell or a refusal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from rnncell.errors import ModelFileError
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.graph import FoldedGraph, GraphInput, OnnxNode, is_integer
from rnncell.importers.onnx.tracing.layers import LAYERS, NodeCall, embedding
from rnncell.importers.onnx.tracing.tags import (
    TaggedChain,
    TagRange,
    in_order,
    keeps_axes,
    places_in,
)
from rnncell.importers.source import Array, Arrays, Draft

# Operators that move the elements of their first input (Concat: of all) and change none.
_MOVES = {
    *("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile"),
    *("Slice", "Split", "Concat", "Gather", "GatherElements", "GatherND"),
}
# What exporters do with sizes and lengths. Min, Less and their kin are left out: they could make
# the graph act differently at other sizes than those tried.
_ON_SIZES = _MOVES | {
    *("Cast", "CastLike", "Add", "Sub", "Mul", "Div", "ReduceProd", "Equal", "Not", "Where"),
    *("ConstantOfShape", "Range", "TopK", "ScatterElements", "ScatterND", "Shape", "Size"),
}
_CUTS = {"Slice", "Split", "Gather", "GatherElements", "GatherND"}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TO_THE_END = 10**6  # a slice's bound from here up means "all"


class InputRoles(NamedTuple):
    x: GraphInput
    lengths: GraphInput | None
    states: list[GraphInput]


class TrialSizes(NamedTuple):
    steps: int
    batch: int
    padding: int  # the steps that even the longest row lacks, where there are lengths


class Trace:
    """`axes` says what x's first axes are: "tn", "nt", "t" or "n". The rest are its features."""

    def __init__(
        self, graph: FoldedGraph, inputs: InputRoles, axes: str, probe: TrialSizes
    ) -> None:
        steps, batch, padding = probe
        self._graph, self._axes, self._inputs = graph, axes, inputs
        features = [size or 0 for size in inputs.x.dims[len(axes) :]]
        self._signal = TaggedChain(steps, batch, int(np.prod(features)))
        x = self._signal.stage.tags.reshape(steps, batch, -1)
        x = x.swapaxes(0, 1) if axes == "nt" else x
        shape = [{"t": steps, "n": batch}[axis] for axis in axes] + features
        self._tagged: Arrays = {inputs.x.name: x.reshape(shape)}
        self._known = dict(graph.constants)
        self._free_states = np.empty(0, int)
        for state in inputs.states:
            tags = self._signal.new_tags(tuple(size or batch for size in state.dims))
            self._tagged[state.name] = tags
            self._free_states = np.append(self._free_states, tags)
        self._lengths = np.roll(steps - padding - np.arange(batch), 1).clip(1)  # unsorted
        if inputs.lengths:
            self._known[inputs.lengths.name] = self._lengths
        self._final_states: list[Array] = []  # h and c of each layer and direction
        self._y = TagRange(0, 0, 0)
        self._cast_to_ids = False
        self.progress = 0  # nodes run
        self.axes_fit = False  # whether the first recurrent node took steps for steps

    def run(self, nodes: Sequence[OnnxNode]) -> Draft:
        self._run(nodes)
        self._check_outputs()
        chain = self._signal.chain
        if self._cast_to_ids and [layer["type"] for layer in chain.before[:1]] != ["embedding"]:
            raise ModelFileError("it casts its input to integers, and has no embedding")
        if self._inputs.lengths and self._signal.lengths is None:
            raise ModelFileError(
                f"its recurrent nodes do not take the input {self._inputs.lengths.name!r} as "
                "sequence_lens, and a cell has no other use for it"
            )
        return chain.draft(batch_first=self._axes == "nt")

    def _run(self, nodes: Sequence[OnnxNode]) -> None:
        for node in nodes:
            self.progress += 1
            try:
                self._step(
                    NodeCall(node, self._graph.opset, self._signal, self._tagged, self._known)
                )
            except ModelFileError as error:
                raise ModelFileError(f"{node}: {error}") from None
            except (ValueError, IndexError, TypeError, RuntimeError) as error:
                raise ModelFileError(f"{node} does not fit its inputs: {error!s:.300}") from error

    def _step(self, call: NodeCall) -> None:
        node = call.node
        tagged = [name in self._tagged for name in node.inputs]
        if node.op == "If":
            self._if(call)
        elif node.op in ("Shape", "Size") or (node.op == "CastLike" and not tagged[0]):
            stand_ins = {n: self._tagged[n].astype("f4") for n in node.inputs if n in self._tagged}
            self._known |= self._graph.evaluate(node, self._known | stand_ins)
        elif not any(tagged) and node.op in _ON_SIZES:
            if node.op in _CUTS and (None in self._inputs.x.dims or self._inputs.lengths):
                self._check_table(call)
            self._known |= self._graph.evaluate(node, self._known)
        elif node.op == "Gather" and tagged[1]:
            self._tagged[node.outputs[0]] = embedding(call)
        elif node.op in _MOVES:
            self._move(call)
        elif node.op in ("Cast", "Dropout"):
            self._tagged[node.outputs[0]] = self._unchanged(call)
        elif node.op in recurrent.OPERATORS:
            self._recur(call)
        elif node.op in LAYERS:
            self._tagged[node.outputs[0]] = LAYERS[node.op](call)
        else:
            raise ModelFileError("a cell has no layer that does this")

    def _check_table(self, call: NodeCall) -> None:
        """Other sizes than those tried would reach other entries."""
        table = call.constant(0)
        is_table = call.node.inputs[0] in self._graph.constants or table.dtype.kind not in "iu"
        if is_table and (table != table.ravel()[:1]).any():
            raise ModelFileError("what it takes of a constant depends on the size of the input")

    def _if(self, call: NodeCall) -> None:
        """Exporters ask whether an axis has size 1 before they squeeze it."""
        branch = call.attribute("then_branch" if call.constant(0).item() else "else_branch")
        nodes = self._graph.folded(branch)
        self._known |= self._graph.constants
        self._run(nodes)
        for name, result in zip(call.node.outputs, branch.output, strict=True):
            values = self._tagged if result.name in self._tagged else self._known
            values[name] = values[result.name]

    def _move(self, call: NodeCall) -> None:
        node = call.node
        moved = len(node.inputs) if node.op == "Concat" else 1
        values = {
            name: call.tags(index) if index < moved else call.constant(index)
            for index, name in enumerate(node.inputs)
            if name
        }
        if node.op == "Slice" and None in self._inputs.x.dims:
            _check_slice(call)
        results = self._graph.evaluate(node, values)
        if not all(tags.size for tags in results.values()):  # which a longer input might fill
            raise ModelFileError("it takes some of the steps or rows, and of a short input none")
        self._tagged |= results

    def _unchanged(self, call: NodeCall) -> Array:
        chain = self._signal.chain
        if call.node.op == "Dropout" and call.optional(2):
            raise ModelFileError("it is in training mode")
        if call.node.op == "Cast" and call.attribute("to") not in _FLOATS:
            is_first = not chain.before and not chain.parts
            if not is_integer(call.attribute("to")) or not (is_first or chain.ends_in("argmax")):
                raise ModelFileError("a cell computes in floating point")
            self._cast_to_ids |= is_first
        return call.tags()

    def _recur(self, call: NodeCall) -> None:
        signal, node = self._signal, call.node
        names = recurrent.named_inputs(node)
        batch_first = bool(call.attribute("layout"))
        rows = signal.frames(call.tags())
        rows = rows.T if batch_first else rows
        order = rows[0]  # packed sequences come sorted by length
        steps = np.arange(signal.steps)[:, None] * signal.batch
        if rows.shape != (signal.steps, signal.batch) or (rows != steps + order).any():
            raise ModelFileError("it does not take the input's steps in their order")
        self.axes_fit = True
        self._take_lengths(call.optional(4), order)
        for role in ("initial_h", "initial_c"):
            if role in names:
                self._take_state(role, names[role], 0 if batch_first else 1, order)

        part = recurrent.draft(node, self._graph)
        signal.chain.add_recurrent(node.name, part)
        size = part.fields["hidden_size"]
        self._y = signal.advance()
        y = self._y.tags.reshape(signal.steps, signal.batch, -1, size)
        h = y[self._lengths - 1 if signal.lengths is not None else -1, np.arange(signal.batch)]
        if part.fields["direction"] != "forward":
            h[:, -1] = y[0, :, -1]
        signal.final_states = h.reshape(signal.batch, -1)
        c = signal.new_tags(h.shape)
        self._final_states += [*h.swapaxes(0, 1), *c.swapaxes(0, 1)]
        results = [y[:, order].swapaxes(0, 1), h[order], c[order]]  # as under layout 1
        if not batch_first:
            results = [np.moveaxis(each, 0, -2) for each in results]
        self._tagged |= {n: tags for n, tags in zip(node.outputs, results, strict=False) if n}

    def _take_lengths(self, lengths: Array | None, order: Array) -> None:
        signal = self._signal
        is_ragged = bool(self._inputs.lengths) and lengths is not None
        expected = self._lengths[order] if is_ragged else signal.steps
        if lengths is not None and (lengths != expected).any():
            raise ModelFileError("its sequence_lens are not an input of the graph")
        if signal.chain.parts and is_ragged != (signal.lengths is not None):
            raise ModelFileError("some recurrent nodes take sequence_lens and some do not")
        signal.lengths = self._lengths if is_ragged else None

    def _take_state(self, role: str, name: str, batch_axis: int, order: Array) -> None:
        if name in self._known:
            if self._known[name].any():
                raise ModelFileError(
                    f"its {role} is a constant other than zero, and a cell starts from zero or "
                    "from the state that it is given"
                )
            return
        tags = self._tagged[name].take(np.argsort(order), batch_axis)
        if not np.isin(tags, self._free_states).all() or not in_order(tags):
            raise ModelFileError(f"its {role} is neither zero nor its own part of an input")
        self._free_states = np.setdiff1d(self._free_states, tags)

    def _check_outputs(self) -> None:
        """One output may be `out`. Any others must be y or final states, which a cell gives too."""
        signal, outputs = self._signal, self._graph.outputs
        is_summed = signal.chain.parts[-1][1].fields["direction"] == "bidirectional_sum"
        has_out = False
        for name in outputs:
            try:
                if (tags := self._tagged.get(name)) is None:
                    raise ModelFileError("it is nothing that a cell gives")
                # A lone (batch, width) of final states is what the model answers with.
                if self._holds_final_states(tags) and (outputs[1:] or tags.ndim > 2):
                    continue
                if not is_summed and self._y.is_all_of(tags):
                    rows, features = np.divmod(tags - self._y.first, self._y.width)
                elif has_out:
                    raise ModelFileError("a cell has one output besides y and its states")
                else:
                    (rows, features), has_out = signal.place(tags), True
                if not self._is_unshuffled(rows, features):
                    raise ModelFileError("its steps, rows or features are shuffled")
            except ModelFileError as error:
                raise ModelFileError(f"the output {name!r}: {error}") from None

    def _is_unshuffled(self, rows: Array, features: Array) -> bool:
        """Where steps and rows are joined, a batch-first graph may have the rows outermost."""
        steps, batch, width = self._signal.steps, self._signal.batch, features.max() + 1
        orders = [rows, rows % batch * steps + rows // batch] if self._axes == "nt" else [rows]
        return keeps_axes(rows, batch) and any(in_order(o * width + features) for o in orders)

    def _holds_final_states(self, tags: Array) -> bool:
        """Whether the tensor is made of whole states, each in its order, and of nothing else."""
        if tags.size > sum(state.size for state in self._final_states):
            return False
        held = [state for state in self._final_states if np.isin(state, tags).all()]
        places = (places_in(tags, state) for state in held)
        return tags.size == sum(state.size for state in held) and all(map(in_order, places))


def _check_slice(call: NodeCall) -> None:
    """A bound or a stride past the end of an axis would cut a longer input in another way."""
    starts, ends = (call.attribute(n) or call.constant(i) for i, n in ((1, "starts"), (2, "ends")))
    axes, strides = call.attribute("axes") or call.optional(3), call.optional(4)
    for index, bounds in enumerate(zip(starts, ends, strict=True)):
        size = call.tags().shape[index if axes is None else axes[index]]
        numbers = map(int, (*bounds, 1 if strides is None else strides[index]))
        if cuts := [number for number in numbers if size < abs(number) < _TO_THE_END]:
            raise ModelFileError(f"it cuts its input at {cuts[0]}, and a cell takes all of it")
