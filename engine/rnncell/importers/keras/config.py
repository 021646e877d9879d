"""Reads a model's JSON configuration, which Keras 2 and 3 spell differently."""

from collections.abc import Iterator
from typing import Any

from rnncell.errors import ModelFileError
from rnncell.importers.source import Fields

MODEL_CLASSES = ("Sequential", "Functional", "Model")
_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")


def name_of(layer: Fields) -> str:
    return str(layer["config"]["name"])


def layers_of(model: Fields) -> list[Fields]:
    """Empty for a plain layer, and for a subclass of Model, whose architecture is code."""
    body = model["config"]
    layers: list[Fields] = body if isinstance(body, list) else body.get("layers", [])
    return layers


def all_layers(model: Fields, folder: str = "") -> Iterator[tuple[str, Fields]]:
    """Each layer by its path. That of a layer in a nested model is "model/layer"."""
    for layer in layers_of(model):
        path = folder + name_of(layer)
        yield path, layer
        if layer["class_name"] in MODEL_CLASSES:
            yield from all_layers(layer, f"{path}/")


def check_built_in(layer: Fields) -> None:
    """A user's class can have a built-in one's name. Only `.keras` files record the module."""
    module = layer.get("module", "keras")
    if str(module).partition(".")[0] not in _KERAS_PACKAGES:
        raise ModelFileError(
            f"{layer['class_name']!r:.100} is a custom class, not Keras's own, and its code is "
            "not in the file"
        )


def references(value: Any) -> Iterator[tuple[str, int]]:
    """The layer and output that each [layer, call, output] within `value` stands for."""
    match value:
        case [str(layer), int(), int(output), *rest]:
            yield layer, output
            yield from references(rest)
        case [*items]:
            for item in items:
                yield from references(item)
        case {**entries}:
            yield from references(list(entries.values()))


def call_arguments(layer: Fields) -> Fields:
    """What a Functional model passes to a layer, by name, apart from its input and any None."""
    arguments: Fields = {}
    for call in layer["inbound_nodes"]:
        if isinstance(call, dict):  # Keras 3. These are a recurrent layer's positional arguments.
            positional = ("initial_state", "mask", "training")
            arguments |= dict(zip(positional, call["args"][1:], strict=False))
            arguments |= call["kwargs"]
        else:  # Keras 2: [layer, call, output, keywords] for each input
            for entry in call:
                if isinstance(entry[-1], dict):
                    arguments |= entry[-1]
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and name not in ("inputs", "sequences")
    }
