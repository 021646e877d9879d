"""An LSTM, GRU or RNN node, as the draft of a one-layer cell."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.importers.drafts.recurrent import infer_fields, reordered
from rnncell.importers.onnx.graph import FoldedGraph, OnnxNode
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.descriptor import GATES

OPERATORS = ("LSTM", "GRU", "RNN")
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_GATE_ORDER = {"lstm": "iofg", "gru": "urn", "rnn": "h"}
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


def named_inputs(node: OnnxNode) -> dict[str, str]:
    """The inputs that the node has, by the specification's names."""
    return {role: name for role, name in zip(_INPUTS, node.inputs, strict=False) if name}


def draft(node: OnnxNode, graph: FoldedGraph) -> Draft:
    node.part = node.part or _convert(node, graph.constants)
    return replace(node.part, fields=dict(node.part.fields))


def _convert(node: OnnxNode, values: Mapping[str, Array]) -> Draft:
    kind, attributes = node.op.lower(), node.attributes
    if unknown := attributes.keys() - _ATTRIBUTES - {_OWN_ATTRIBUTE.get(kind)}:
        raise ModelFileError(f"the attribute {listed(unknown)} is unknown")
    direction = attributes.get("direction", "forward")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ModelFileError(f"the direction {direction!r} is unknown")
    suffixes = ("", "_reverse") if direction == "bidirectional" else ("",)
    names = {role: name for role, name in named_inputs(node).items() if role in "WRBP"}
    weights = {role: _weight(role, name, values, len(suffixes)) for role, name in names.items()}

    arrays: Arrays = {}
    for index, suffix in enumerate(suffixes):
        own = {role: weight[index] for role, weight in weights.items()}
        arrays |= {name + suffix: array for name, array in _native(node, own)}
    fields = infer_fields(arrays) | {"direction": direction, "clip": attributes.get("clip")}
    size = attributes.get("hidden_size", fields["hidden_size"])
    if (fields["kind"], fields["hidden_size"]) != (kind, size):
        raise ModelFileError(f"hidden_size is {size}, but R has shape {weights['R'].shape}")
    fields |= _activation_fields(node, len(suffixes))
    if attributes.get("input_forget") and fields["gate_activation"] != "sigmoid":
        raise ModelFileError("input_forget is supported with Sigmoid gates only")
    return Draft(fields, arrays, recorded=True, sources=frozenset(names.values()))


def _weight(role: str, name: str, values: Mapping[str, Array], directions: int) -> Array:
    if name not in values:
        raise ModelFileError(
            f"its {role}, {name!r}, comes from the graph's inputs; weights must be in the file"
        )
    if (weight := values[name]).ndim != (3 if role in "WR" else 2) or len(weight) != directions:
        raise ModelFileError(f"{role}'s shape, {weight.shape}, does not fit its direction")
    return weight


def _native(node: OnnxNode, weights: Arrays) -> Iterator[tuple[str, Array]]:
    """One direction's tensors."""
    kind = node.op.lower()
    outputs, size = weights["R"].shape
    biases = weights.get("B", np.zeros(2 * outputs)).astype(np.float64).reshape(2, outputs)
    if node.attributes.get("linear_before_reset"):
        yield "b_x", biases[1, -size:].copy()
        biases[1, -size:] = 0
    tensors = {"w": weights["W"].T, "r": weights["R"].T, "b": biases.sum(axis=0)}
    tensors = {name: reordered(t, _GATE_ORDER[kind], GATES[kind]) for name, t in tensors.items()}
    if "P" in weights:
        tensors["p"] = reordered(weights["P"], "iof", "ifo")
    for name, tensor in tensors.items():
        if node.attributes.get("input_forget"):  # f = 1 - sigmoid(a_i) = sigmoid(-a_i)
            gates = np.split(tensor, tensor.shape[-1] // size, axis=-1)
            gates[1 if name == "p" else 2][...] = -gates[0]
        yield name, tensor


def _activation_fields(node: OnnxNode, directions: int) -> Fields:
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
