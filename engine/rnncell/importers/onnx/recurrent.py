"""An LSTM, GRU or RNN node, as the draft of a one-layer cell."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.graphs.tracing.nodes import Node
from rnncell.importers.drafts.recurrent import infer_fields
from rnncell.importers.limits import tensor_bytes
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.descriptor import GATES
from rnncell.model.weights.gates import ONNX_GATES, merge_biases, reorder_gates

OPERATORS = ("LSTM", "GRU", "RNN")
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_PEEPHOLE_GATES = ("i", "f", "o")  # the native order
_ATTRIBUTES = {
    *("activations", "activation_alpha", "activation_beta", "clip", "direction", "hidden_size"),
    *("layout", "output_sequence"),
}
_OWN_ATTRIBUTE = {"lstm": "input_forget", "gru": "linear_before_reset"}
# The descriptor's field that each of a direction's activations sets, and the default.
_ROLES = {
    "lstm": (("gate_activation", "Sigmoid"), ("activation", "Tanh"), ("activation", "Tanh")),
    "gru": (("gate_activation", "Sigmoid"), ("activation", "Tanh")),
    "rnn": (("activation", "Tanh"),),
}
# Our name for each activation, and the parameters that it takes, with ONNX's defaults.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "tanh": ("tanh", {}),
    "sigmoid": ("sigmoid", {}),
    "relu": ("relu", {}),
    "leakyrelu": ("leaky_relu", {"alpha": 0.01}),
    "hardsigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
}


def named_inputs(node: Node) -> dict[str, str]:
    """The inputs that the node has, by the specification's names."""
    return {role: name for role, name in zip(_INPUTS, node.inputs, strict=False) if name}


def draft(node: Node, graph: FoldedGraph) -> Draft:
    if id(node) not in graph.drafts:
        graph.drafts[id(node)] = _convert(node, graph)
    part = graph.drafts[id(node)]
    return replace(part, fields=dict(part.fields))


def _convert(node: Node, graph: FoldedGraph) -> Draft:
    kind = node.op.lower()
    attributes = node.attributes
    unknown = attributes.keys() - _ATTRIBUTES - {_OWN_ATTRIBUTE.get(kind)}
    if unknown:
        raise ModelFileError(f"the attribute {listed(unknown)} is unknown")
    direction = attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ModelFileError(f"the direction {direction!r} is unknown")
    suffixes = ("", "_reverse") if direction == "bidirectional" else ("",)
    names = {role: name for role, name in named_inputs(node).items() if role in "WRBP"}
    weights = {
        role: _weight(role, name, graph.constants, len(suffixes)) for role, name in names.items()
    }
    for weight in weights.values():  # many nodes can share one tensor, and each gets a copy
        graph.budget.spend(tensor_bytes(weight.shape), f"the weights of {node}")

    arrays: Arrays = {}
    for index, suffix in enumerate(suffixes):
        own = {role: weight[index] for role, weight in weights.items()}
        arrays |= {name + suffix: array for name, array in _native(node, own).items()}
    fields = infer_fields(arrays) | {"direction": direction, "clip": attributes.get("clip")}
    size = attributes.get("hidden_size", fields["hidden_size"])
    if (fields["kind"], fields["hidden_size"]) != (kind, size):
        raise ModelFileError(f"hidden_size is {size}, but R has shape {weights['R'].shape}")
    fields |= _activation_fields(node, len(suffixes))
    if attributes.get("input_forget") and fields["gate_activation"] != "sigmoid":
        raise ModelFileError("input_forget is supported with Sigmoid gates only")
    sources = frozenset(graph.initializers_behind(names.values()))
    return Draft(fields, arrays, recorded=True, sources=sources)


def _weight(role: str, name: str, values: Mapping[str, Array], directions: int) -> Array:
    if name not in values:
        raise ModelFileError(
            f"its {role}, {name!r}, is known only when the graph runs; weights must be in the file"
        )
    weight = values[name]
    if weight.ndim != (3 if role in "WR" else 2) or len(weight) != directions:
        raise ModelFileError(f"{role}'s shape, {weight.shape}, does not fit its direction")
    return weight


def _native(node: Node, weights: Arrays) -> Arrays:
    """One direction's tensors."""
    kind = node.op.lower()

    def in_native_order(array: Array) -> Array:
        return reorder_gates(array, ONNX_GATES[kind], GATES[kind])

    outputs = len(weights["R"])
    biases = weights.get("B", np.zeros(2 * outputs)).astype(np.float64).reshape(2, outputs)
    input_bias, recurrent_bias = in_native_order(biases)
    linear_before_reset = bool(node.attributes.get("linear_before_reset"))
    tensors = {"w": in_native_order(weights["W"].T), "r": in_native_order(weights["R"].T)}
    tensors |= merge_biases(input_bias, recurrent_bias, linear_before_reset)
    if "P" in weights:
        tensors["p"] = reorder_gates(weights["P"], "iof", _PEEPHOLE_GATES)
    if node.attributes.get("input_forget"):  # f = 1 - sigmoid(a_i) = sigmoid(-a_i)
        for name, tensor in tensors.items():
            order = _PEEPHOLE_GATES if name == "p" else GATES[kind]
            gates = dict(zip(order, np.split(tensor, len(order), axis=-1), strict=True))
            gates["f"][...] = -gates["i"]
    return tensors


def _activation_fields(node: Node, directions: int) -> Fields:
    roles = _ROLES[node.op.lower()] * directions
    names = node.attributes.get("activations", [default for _, default in roles])
    if node.op == "RNN" and len(names) == 2:  # the default has two, whatever the direction
        names = names[:directions]
    if len(names) != len(roles):
        raise ModelFileError(f"expected {len(roles)} activations, got {names}")
    supplies = {
        key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")
    }
    chosen: dict[str, Fields] = {}
    for (field, _), name in zip(roles, names, strict=True):
        if name.lower() not in _ACTIVATIONS:
            raise ModelFileError(
                f"activations has {name}; Tanh, Sigmoid, Relu, LeakyRelu and HardSigmoid work"
            )
        ours, defaults = _ACTIVATIONS[name.lower()]
        fields: Fields = {f"{field}_{k}": next(supplies[k], v) for k, v in defaults.items()}
        fields[field] = ours
        if chosen.setdefault(field, fields) != fields:
            raise ModelFileError(
                f"activations are {names}, but a cell has one for its gates and one for the rest, "
                "with the same parameters in both directions"
            )
    return {key: value for fields in chosen.values() for key, value in fields.items()}
