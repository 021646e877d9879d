"""Keras's recurrent layers, as drafts of a one-layer cell."""

from dataclasses import replace

from rnncell.errors import ModelFileError, listed
from rnncell.importers.drafts.recurrent import KERAS_STEMS, from_names
from rnncell.importers.keras.config import check_built_in
from rnncell.importers.keras.weights import split_directions
from rnncell.importers.source import Arrays, Draft, Fields

_KINDS = {"SimpleRNN": "rnn", "LSTM": "lstm", "GRU": "gru"}
CLASSES = (*_KINDS, "Bidirectional")
_DIRECTION_OF_MERGE = {"concat": "bidirectional", "sum": "bidirectional_sum"}
LEAKY_RELU_SLOPE = 0.2  # of the activation function; the layer states its own


def from_weights(names: list[str], tensors: Arrays) -> Draft:
    """A direction has two matrices and perhaps a bias."""
    roles = {}
    for suffix, direction in zip(("", "_reverse"), split_directions(names), strict=False):
        if len(direction) not in (2, 3):
            raise ModelFileError(f"expected two matrices and a bias, got {listed(direction)}")
        for stem, name in zip(KERAS_STEMS, direction, strict=False):
            roles[stem + suffix] = name
    return from_names(roles, tensors)


def from_layer(layer: Fields, version: str, names: list[str], tensors: Arrays) -> Draft:
    config = layer["config"]
    if layer["class_name"] == "Bidirectional":
        check_built_in(layer)
        settings = _bidirectional_settings(config, version)
    else:
        settings = _settings(layer, version)
    draft = from_weights(names, tensors)
    return replace(draft, fields=draft.fields | settings, recorded=True, questions={})


def _bidirectional_settings(config: Fields, version: str) -> Fields:
    if config["merge_mode"] not in _DIRECTION_OF_MERGE:
        raise ModelFileError(f"merge_mode is {config['merge_mode']!r}; 'concat' and 'sum' work")
    forward = _settings(config["layer"], version)
    if forward["direction"] != "forward":
        raise ModelFileError("the layer that it wraps has go_backwards")
    backward = _settings(config.get("backward_layer") or config["layer"], version)
    if backward | {"direction": "forward"} != forward:
        raise ModelFileError("its backward_layer is set up differently from the forward one")
    return forward | {"direction": _DIRECTION_OF_MERGE[config["merge_mode"]]}


def _settings(layer: Fields, version: str) -> Fields:
    config = layer["config"]
    check_built_in(layer)
    if layer["class_name"] not in _KINDS:
        raise ModelFileError(f"{layer['class_name']} is not among {listed(_KINDS)}")
    if config.get("time_major"):
        raise ModelFileError("time_major is not supported")
    kind = _KINDS[layer["class_name"]]
    settings = {"kind": kind, "direction": "reverse" if config["go_backwards"] else "forward"}
    settings |= _activation("activation", config["activation"], version)
    if kind != "rnn":
        settings |= _activation("gate_activation", config["recurrent_activation"], version)
    if kind == "gru":
        settings["linear_before_reset"] = config.get("reset_after", False)
    return settings


def _activation(field: str, name: object, version: str) -> Fields:
    if name in ("tanh", "sigmoid", "relu"):
        return {field: name}
    if name == "leaky_relu":
        return {field: name, f"{field}_alpha": LEAKY_RELU_SLOPE}
    if name == "hard_sigmoid":
        if not version:
            raise ModelFileError("hard_sigmoid's slope depends on Keras's version, which is absent")
        slope = 0.2 if version.startswith(("1.", "2.")) else 1 / 6
        return {field: name, f"{field}_alpha": slope}
    raise ModelFileError(f"the activation {name!r:.100} is not supported within a cell")
