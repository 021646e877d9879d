"""Convolutions and pools over time. Each keeps the frames that its window reaches back to."""

from dataclasses import replace

import numpy as np

from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.streaming.rewriting.framewise import Operands
from rnncell.graphs.streaming.rewriting.probing import Prober
from rnncell.graphs.streaming.rewriting.timeline import Operand, Timed, Untimed, resized
from rnncell.graphs.streaming.rewriting.writer import FrameWriter
from rnncell.graphs.tracing.nodes import Node

_OPERATORS = ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool")
_FIRST_SPATIAL_AXIS = 2  # after the batch and the channels


def slides_over_time(node: Node, operands: Operands) -> bool:
    x = operands.get(node.inputs[0]) if node.op in _OPERATORS else None
    return isinstance(x, Timed) and x.axis >= _FIRST_SPATIAL_AXIS


def rewrite_window(
    node: Node, operands: Operands, prober: Prober, writer: FrameWriter
) -> dict[str, Operand]:
    x = operands[node.inputs[0]]
    assert isinstance(x, Timed)
    if any(isinstance(operands.get(name), Timed) for name in node.inputs[1:]):
        raise NotStreamable("has weights that change over time")
    rank = len(x.shape) - _FIRST_SPATIAL_AXIS
    axis = x.axis - _FIRST_SPATIAL_AXIS
    attributes = node.attributes
    stride = attributes.get("strides", [1] * rank)[axis]
    if stride != 1 or "output_shape" in attributes:
        raise NotStreamable("changes the rate of the steps")
    extent = _extent(node, operands, axis, rank)
    is_padded_evenly = attributes.get("auto_pad", "").startswith("SAME")
    if is_padded_evenly and extent > 1:
        raise NotStreamable("looks ahead: it pads the sequence at both ends")

    pads = list(attributes.get("pads", [0] * 2 * rank))
    before = pads[axis]
    after = pads[rank + axis]
    pads[axis] = pads[rank + axis] = 0
    if node.op == "ConvTranspose":  # its pads say how much of a fully padded result is dropped
        before = extent - 1 - before
        after = extent - 1 - after
        pads[axis] = pads[rank + axis] = extent - 1

    earlier = x.lead + before
    if earlier < extent - 1:
        raise NotStreamable(
            f"looks ahead: its first step needs step {extent - 1 - earlier} of its input. Pad the "
            f"sequence with {extent - 1} steps at its start, and none at its end"
        )
    window = writer.window(x, earlier, _fill(node, x, before), node.name)
    if earlier > extent - 1:
        window = writer.take(window, range(extent), x.axis)

    changes: dict[str, object] = {}
    if attributes.get("auto_pad", "NOTSET") == "NOTSET":
        changes = {"pads": pads}
    elif any(pads):
        changes = {"pads": pads, "auto_pad": "NOTSET"}
    frames = {
        **operands,
        node.inputs[0]: Untimed(window, resized(x.shape, x.axis, extent), x.dtype),
    }
    name = node.outputs[0]
    frame = prober.probe(replace(node, attributes=attributes | changes), frames).results[name]
    if frame.shape[x.axis] != 1:
        raise NotStreamable("adds steps")
    writer.copy(node, frames, **changes)
    size = x.shape[x.axis] + before + after - (extent - 1)
    shape = resized(frame.shape, x.axis, size)
    return {name: Timed(name, shape, frame.dtype, x.axis, np.arange(size))}


def _extent(node: Node, operands: Operands, axis: int, rank: int) -> int:
    """The steps from a window's first tap to its last."""
    kernel = node.attributes.get("kernel_shape")
    if kernel is None:
        weights = operands[node.inputs[1]]
        assert not isinstance(weights, list)
        kernel = weights.shape[_FIRST_SPATIAL_AXIS:]
    dilation = node.attributes.get("dilations", [1] * rank)[axis]
    return int((kernel[axis] - 1) * dilation + 1)


def _fill(node: Node, x: Timed, padding: int) -> float:
    """What the history holds at first: the node's own padding, and then that of x."""
    if padding <= 0:
        return x.fill
    if node.op == "AveragePool" and not node.attributes.get("count_include_pad"):
        raise NotStreamable("averages fewer values at the first steps than at the others")
    # A state must stay finite.
    fill = float(np.finfo(np.float32).min) if node.op == "MaxPool" else 0.0
    if x.lead and x.fill != fill:
        raise NotStreamable("pads a sequence that was padded with another value")
    return fill
