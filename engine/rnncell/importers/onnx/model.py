"""The whole graph as a cell: which input is which, and which of x's axes is time."""

from collections import Counter
from contextlib import suppress
from operator import itemgetter

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.graphs.tracing.nodes import Node, needed
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.fusions import fused
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.onnx.tracing.trace import InputRoles, Trace, TrialSizes
from rnncell.importers.source import Draft

# The sizes tried where the graph leaves them open. There are two, so that what holds by chance
# shows: a fixed index that is the last step, say, or a length that is taken for a constant.
# They are one apart, so that no stride ends on the last step or row of both.
_TRIALS = (TrialSizes(steps=6, batch=3, padding=2), TrialSizes(steps=7, batch=4, padding=1))


def draft_model(graph: FoldedGraph, headless: bool = False) -> Draft:
    """`headless` leaves out all that follows the recurrent nodes."""
    nodes = fused(graph)
    stack = [node for node in nodes if node.op in recurrent.OPERATORS]
    if not stack:
        raise ModelFileError(_why_no_recurrence(nodes))
    outputs = graph.outputs
    if headless:
        nodes = needed(nodes, [name for node in stack for name in node.outputs])
        outputs = []
    inputs = _input_roles(graph, nodes, stack[0])
    draft = _best_reading(graph, nodes, inputs, outputs)
    below_head = graph.initializers_behind(name for node in stack for name in node.inputs)
    draft.layer_sources = {
        "input_layers": graph.initializers_behind(stack[0].inputs[:1]),
        "output_layers": graph.initializers_behind(graph.outputs) - below_head,
    }
    return draft


def _best_reading(
    graph: FoldedGraph, nodes: list[Node], inputs: InputRoles, outputs: list[str]
) -> Draft:
    """The draft for the first reading of x's axes that works, or the furthest one's refusal."""
    refusals = []
    for axes in _readings(graph, nodes, inputs):
        drafts = []
        for sizes in _trial_sizes(inputs, axes):
            trace = Trace(graph, inputs, axes, sizes)
            try:
                drafts.append(trace.run(nodes, outputs))
            except ModelFileError as refusal:
                progress = (len(drafts), trace.stack.saw_steps, trace.nodes_run)
                refusals.append((progress, str(refusal)))
                break
        else:
            if len(drafts) > 1 and not _alike(*drafts):
                raise ModelFileError("what the graph computes depends on the size of its input")
            return drafts[0]
    _, message = max(refusals, key=itemgetter(0))
    raise ModelFileError(message)


def _trial_sizes(inputs: InputRoles, axes: str) -> list[TrialSizes]:
    """_TRIALS, with the sizes that the graph fixes. An axis that x lacks has size 1."""
    fixed = dict(zip(axes, inputs.x.dims, strict=False))
    trials = []
    for trial in _TRIALS:
        steps = fixed.get("t", 1) or trial.steps
        batch = fixed.get("n", 1) or trial.batch
        padding = trial.padding if inputs.lengths else 0
        if padding and steps < 4:
            padding -= 1  # or too few steps would be left to tell one from another
        trials.append(TrialSizes(steps, batch, padding))
    return list(dict.fromkeys(trials))


def _why_no_recurrence(nodes: list[Node]) -> str:
    counts = Counter(node.op for node in nodes)
    loops = counts.keys() & {"Loop", "Scan"}
    if loops:
        form = f"written as a {min(loops)}"
    else:
        usual = ", ".join(f"{count} {op}" for op, count in counts.most_common(6))
        form = f"unrolled into other operators ({usual})"
    return (
        "the graph has no recurrent node (LSTM, GRU or RNN). If it has a recurrence, that is "
        f"{form}; load the weights or the model that it was exported from"
    )


def _input_roles(graph: FoldedGraph, nodes: list[Node], first: Node) -> InputRoles:
    """x is the input that feeds the `first` recurrent node. Of the rest, integers are lengths."""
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
    lengths = integers[0] if integers else None
    states = [each for each in others if not each.is_integer]
    return InputRoles(sources[0], lengths, states)


def _readings(graph: FoldedGraph, nodes: list[Node], inputs: InputRoles) -> list[str]:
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
        trace = Trace(graph, inputs, "nt", _TRIALS[0])
        with suppress(ModelFileError):
            trace.run(nodes, outputs=[])
        if trace.stack.saw_steps:
            readings.remove("tn")
    return readings


def _alike(one: Draft, other: Draft) -> bool:
    ours = one.layer_arrays
    theirs = other.layer_arrays
    return one.fields == other.fields and all(
        np.array_equal(ours[name], theirs[name], equal_nan=True) for name in ours
    )
