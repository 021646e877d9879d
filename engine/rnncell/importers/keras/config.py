"""Reads a model's JSON configuration, which Keras 2 and 3 spell differently."""

import json
from typing import Any, NamedTuple

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.source import Fields

MODEL_CLASSES = ("Sequential", "Functional", "Model")
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")


class Reference(NamedTuple):
    """A tensor: which output of which call of which layer. With no output, it is all of them."""

    layer: str
    call: int = 0
    output: int | None = None


def parse(text: str | bytes) -> Fields | None:
    def in_later_form(entry: Fields) -> Fields:
        """Early Keras 2 writes a Sequential's layers in place of its settings."""
        if entry.get("class_name") == "Sequential" and isinstance(entry.get("config"), list):
            return entry | {"config": {"layers": entry["config"]}}
        return entry

    model: Fields | None = json.loads(text, object_hook=in_later_form)
    return model


def name_of(layer: Fields) -> str:
    """An operation has its name beside its settings, and a cell may have none."""
    return str(layer.get("name") or layer["config"].get("name") or layer["class_name"].lower())


def layers_of(model: Fields) -> list[Fields]:
    """Empty for a plain layer, and for a subclass of Model, whose architecture is code."""
    layers: list[Fields] = model["config"].get("layers", [])
    return layers


def is_built_in(module: object) -> bool:
    return str(module).partition(".")[0] in _KERAS_PACKAGES


def check_built_in(layer: Fields) -> None:
    """A user's class can have a built-in one's name. Only `.keras` files record the module."""
    if not is_built_in(layer.get("module", "keras")):
        raise ModelFileError(
            f"{layer['class_name']!r:.100} is a custom class, not Keras's own, and its code is "
            "not in the file"
        )


def decoded(value: Any) -> Any:
    """What Keras wrote as JSON, with its tensors, slices and arrays back. Tuples become lists."""
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Reference(*history)
        case {"class_name": "__tuple__", "items": items}:
            return decoded(items)
        case {"class_name": "__tuple__", "config": {"value": items}}:
            return decoded(items)
        case {"class_name": "__tensor__" | "__numpy__", "config": {"value": values}}:
            return np.array(values)
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": bounds}:
            return decoded(bounds)
        case {"start": start, "stop": stop, "step": step}:
            return slice(decoded(start), decoded(stop), decoded(step))
        case {"class_name": _}:
            return value  # a layer or the like, which is read when its turn comes
        case [str(layer), int(call), int(output)] if call >= 0:
            return Reference(layer, call, output)
        case [*items]:
            return [decoded(item) for item in items]
        case {**entries}:
            return {key: decoded(entry) for key, entry in entries.items()}
    return value


def call_arguments(call: Any) -> tuple[list[Any], Fields]:
    """The positional and the named arguments of one of a layer's `inbound_nodes`."""
    if isinstance(call, dict) and "args" in call:  # Keras 3
        return decoded(call["args"]), decoded(call["kwargs"])

    # Keras 2 writes the first argument alone, with the named ones after each of its tensors.
    keywords: Fields = {}

    def without_keywords(value: Any) -> Any:
        match value:
            case [str(layer), int(index), output, *rest]:
                keywords.update(*rest)
                is_constant = layer == "_CONSTANT_VALUE"
                return decoded(output) if is_constant else Reference(layer, index, output)
            case {**entries}:
                return {key: without_keywords(entry) for key, entry in entries.items()}
        return [without_keywords(item) for item in value]

    first = without_keywords(call)
    if isinstance(first, list) and len(first) == 1:
        (first,) = first
    return [first], decoded(keywords)
