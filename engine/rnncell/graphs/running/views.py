"""Nodes that only rearrange a tensor's axes. numpy does that in a tenth of a session's time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller

import onnx
from onnx import numpy_helper

from rnncell.graphs.analysis.structure import operator, stored_tensors
from rnncell.graphs.arguments import Feeds
from rnncell.model.signature import Array

_View = Callable[[Array], Array]


class Views:
    """Stands in for a session. Its results may share memory with its inputs."""

    def __init__(self, steps: list[tuple[str, _View, str]]) -> None:
        self._steps = steps  # each one's input, function and result

    def run(self, feeds: Feeds, outputs: Sequence[str], _: object) -> list[Array]:
        """It adds to `feeds`. A tensor that does not fit its node is a ValueError."""
        for source, view, result in self._steps:
            feeds[result] = view(feeds[source])
        return [feeds[name] for name in outputs]


def as_views(graph: onnx.GraphProto) -> Views | None:
    """None if the graph does anything else. Its nodes must be in order."""
    stored = stored_tensors(graph)
    known = {value.name for value in graph.input}
    steps = []
    for node in graph.node:
        if operator(node) == "Constant":
            continue
        view = _view_for(node, stored)
        if view is None or node.input[0] not in known:
            return None
        steps.append((node.input[0], view, node.output[0]))
        known.add(node.output[0])
    return Views(steps) if known.issuperset(value.name for value in graph.output) else None


def _view_for(node: onnx.NodeProto, stored: Mapping[str, onnx.TensorProto]) -> _View | None:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    op = operator(node)
    if op == "Transpose" and "perm" in attributes:
        return methodcaller("transpose", tuple(attributes["perm"].ints))
    if op not in ("Squeeze", "Reshape") or len(node.input) != 2 or node.input[1] not in stored:
        return None
    numbers = tuple(numpy_helper.to_array(stored[node.input[1]]).ravel().tolist())
    if op == "Squeeze":
        return methodcaller("squeeze", numbers) if numbers else None
    keeps_zeros = "allowzero" in attributes and attributes["allowzero"].i
    is_known = not keeps_zeros and all(size >= -1 for size in numbers)
    return partial(_reshaped, numbers) if is_known else None


def _reshaped(shape: tuple[int, ...], array: Array) -> Array:
    """A size of 0 keeps the one that the array has."""
    if 0 in shape[array.ndim :]:
        raise ValueError("the array has too few axes")
    return array.reshape([size or array.shape[axis] for axis, size in enumerate(shape)])
