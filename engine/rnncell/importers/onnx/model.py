"""The whole graph as a cell: which input is which, and which of x's axes is time."""

from collections import Counter
from contextlib import suppress

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.fusions import fused
from rnncell.importers.onnx.graph import FoldedGraph, OnnxNode, needed
from rnncell.importers.onnx.tracing.trace import InputRoles, Trace, TrialSizes
from rnncell.importers.source import Draft

# The sizes tried where the graph leaves them open. There are two, so that what holds by chance
# shows: a fixed index that is the last step, say, or a length that is taken for a constant.
# They are one apart, so that no stride ends on the last step or row of both.
_PROBES = (TrialSizes(steps=6, batch=3, padding=2), TrialSizes(steps=7, batch=4, padding=1))


def draft_model(graph: FoldedGraph) -> Draft:
    nodes = fused(graph)
    inputs = _sort_inputs(graph, nodes)
    refusals = []
    for axes in _readings(graph, nodes, inputs):
        sizes = dict(zip(axes, inputs.x.dims, strict=False))
        probes = [_fitted(probe, sizes, bool(inputs.lengths)) for probe in _PROBES]
        traces, drafts = [Trace(graph, inputs, axes, each) for each in dict.fromkeys(probes)], []
        try:
            for trace in traces:
                drafts.append(trace.run(nodes))
        except ModelFileError as refusal:
            refusals.append(((len(drafts), trace.axes_fit, trace.progress), refusal))
            continue
        if drafts[1:] and not _alike(*drafts):
            raise ModelFileError("what the graph computes depends on the size of its input")
        return drafts[0]
    raise max(refusals, key=lambda each: each[0])[1]  # of the reading that came furthest


def _fitted(probe: TrialSizes, sizes: dict[str, int | None], is_ragged: bool) -> TrialSizes:
    """With the sizes that the graph fixes. Few steps get less padding: one hides too much."""
    steps, batch = sizes.get("t", 1) or probe.steps, sizes.get("n", 1) or probe.batch
    return TrialSizes(steps, batch, probe.padding - (steps < 4) if is_ragged else 0)


def _sort_inputs(graph: FoldedGraph, nodes: list[OnnxNode]) -> InputRoles:
    first = next((node for node in nodes if node.op in recurrent.OPERATORS), None)
    if first is None:
        counts = Counter(node.op for node in nodes)
        usual = ", ".join(f"{count} {op}" for op, count in counts.most_common(6))
        loops = counts.keys() & {"Loop", "Scan"}
        form = f"written as a {min(loops)}" if loops else f"unrolled into other operators ({usual})"
        raise ModelFileError(
            "the graph has no recurrent node (LSTM, GRU or RNN). If it has a recurrence, that is "
            f"{form}; load the weights or the model that it was exported from"
        )
    used = {name for node in nodes for name in node.inputs}
    inputs = [each for each in graph.inputs if each.name in used]
    leading = needed(nodes, first.inputs[:1], shapes_count=False)
    feeding = {first.inputs[0], *(name for node in leading for name in node.inputs)}
    sources = [each for each in inputs if each.name in feeding]
    if len(sources) > 1:  # packing sorts x by the lengths
        sources = [each for each in sources if not (each.is_integer and len(each.dims) == 1)]
    if len(sources) != 1:
        names = listed(each.name for each in sources) or "none"
        raise ModelFileError(f"{first} must be fed by one of the graph's inputs, got {names}")
    others = [each for each in inputs if each is not sources[0]]
    integers = [each for each in others if each.is_integer]
    if len(integers) > 1 or any(len(each.dims) != 1 for each in integers):
        names = listed(each.name for each in integers)
        raise ModelFileError(f"a cell takes x, lengths and states, and the graph takes {names}")
    return InputRoles(
        sources[0], next(iter(integers), None), [e for e in others if not e.is_integer]
    )


def _readings(graph: FoldedGraph, nodes: list[OnnxNode], inputs: InputRoles) -> list[str]:
    """What x's first axes may be."""
    x = inputs.x
    readings = [
        axes
        for axes in ("tn", "nt", "t", "n")
        if len(axes) <= len(x.dims) and None not in x.dims[len(axes) :]
    ]
    if not readings:
        raise ModelFileError(
            f"the input {x.name!r} must be steps and batch, then features of a stated size; "
            f"its shape is {x.dims or 'not stated'}"
        )
    if x.dims[:2] == (1, 1):  # one step of one row fits either way round, so try more
        trace = Trace(graph, inputs, "nt", _PROBES[0])
        with suppress(ModelFileError):
            trace.run(nodes)
        if trace.axes_fit:
            readings.remove("tn")
    return readings


def _alike(one: Draft, other: Draft) -> bool:
    ours, theirs = one.layer_arrays, other.layer_arrays
    return one.fields == other.fields and all(
        np.array_equal(ours[name], theirs[name], equal_nan=True) for name in ours
    )
