"""The cells that run a graph's recurrent nodes, and which of them take the graph's `dtype`."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx

from rnncell.errors import DescriptorError
from rnncell.graphs.analysis.structure import RECURRENT_OPERATORS, all_nodes, label, operator
from rnncell.graphs.description import NodeType
from rnncell.model.descriptor import Descriptor
from rnncell.model.fields import DType
from rnncell.model.signature import Model
from rnncell.model.tensors import weight_shapes

# Of one direction. With fewer, converting a step's rows takes most of what a narrow product saves.
LEAST_NARROW_WEIGHTS = 2**16
_MOST_CAUSES = 3  # in a refusal


class CellOffer(NamedTuple):
    """A cell that can run one of the graph's recurrent nodes."""

    descriptor: Descriptor
    build: Callable[[Descriptor], Model]  # gives it the node's weights


Offers = Mapping[str, CellOffer]  # by the first result that each one's node names


def narrowed(
    graph: onnx.GraphProto, offers: Offers, dtype: DType
) -> tuple[Offers, tuple[NodeType, ...]]:
    """The offers with the large ones in `dtype`, and what that means for each recurrent node."""
    top_level = {name for node in graph.node for name in node.output}
    chosen = dict(offers)
    nodes = []
    for node in all_nodes(graph):
        if operator(node) not in RECURRENT_OPERATORS:
            continue
        result = next(filter(None, node.output), "")
        cause = _why_unchanged(offers.get(result), result in top_level)
        nodes.append(NodeType(label(node), cause))
        if cause is None:
            descriptor, build = offers[result]
            chosen[result] = CellOffer(descriptor.replace(dtype=dtype), build)

    if all(node.why_unchanged for node in nodes):
        causes = [f"{node.label}: {node.why_unchanged}" for node in nodes[:_MOST_CAUSES]]
        raise dtype_refusal(dtype, "; ".join(causes) or "it has no LSTM, GRU or RNN node")
    return chosen, tuple(nodes)


def _why_unchanged(offer: CellOffer | None, is_top_level: bool) -> str | None:
    if not is_top_level:
        return "it lies in a branch or a loop"
    if offer is None:
        return "no cell runs a node with its attributes, or with weights of its kind"
    shapes = weight_shapes(offer.descriptor)
    count = math.prod(shapes["w"]) + math.prod(shapes["r"])
    if count < LEAST_NARROW_WEIGHTS:
        return f"it has {count:,} weights, and a large one has at least {LEAST_NARROW_WEIGHTS:,}"
    return None


def dtype_refusal(dtype: DType, cause: str) -> DescriptorError:
    return DescriptorError(
        f"a dtype is for a graph's large recurrent nodes, and {dtype} would apply to none of this "
        f"one's ({cause})"
    )
