"""Follows a Sequential or Functional model from its inputs to its outputs."""

import graphlib
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from rnncell.errors import ModelFileError, listed
from rnncell.importers.keras.config import (
    MODEL_CLASSES,
    Reference,
    call_arguments,
    decoded,
    layers_of,
    name_of,
)
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor
from rnncell.importers.keras.conversion.call import LayerCall, ModelConversion, Result, tensors_in
from rnncell.importers.keras.weights import LayerWeights
from rnncell.importers.source import Fields

_MODEL_SETTINGS = {"name", "trainable", "dtype", "layers"}
_SEQUENTIAL_SETTINGS = _MODEL_SETTINGS | {"build_input_shape"}
_FUNCTIONAL_SETTINGS = _MODEL_SETTINGS | {"input_layers", "output_layers"}


class Port(NamedTuple):
    """An input or an output of a model, by the name that its callers know."""

    name: str
    reference: Reference


class Wiring:
    """Which tensors each call of each layer takes. A shared layer has several calls."""

    def __init__(self, model: Fields, weights: LayerWeights) -> None:
        layers = layers_of(model)
        self.layers = {name_of(layer): layer for layer in layers}
        if len(self.layers) != len(layers):
            raise ModelFileError("two of its layers have one name")
        self._weights = dict(zip(self.layers, weights.of_layers(layers), strict=True))
        self._calls: dict[Reference, tuple[list[Any], Fields]] = {}
        if model["class_name"] == "Sequential":
            _check_settings(model, _SEQUENTIAL_SETTINGS)
            self.inputs, self.outputs = self._wire_sequential()
        else:
            _check_settings(model, _FUNCTIONAL_SETTINGS)
            self.inputs, self.outputs = self._wire_functional(model["config"])

    def run(
        self, conversion: ModelConversion, inputs: list[KerasTensor], wanted: list[Reference]
    ) -> list[Result]:
        """Convert the calls that lead to the `wanted` tensors, and no others."""
        results: dict[Reference, Result] = {
            _call_of(port.reference): tensor
            for port, tensor in zip(self.inputs, inputs, strict=True)
        }

        def value_of(reference: Reference) -> Result:
            result = results[_call_of(reference)]
            if reference.output is None:
                return result
            tensor = tensors_in(result)[reference.output]
            return tensor.masked(None) if tensor.name in conversion.lost_masks else tensor

        for call in self._in_order(wanted):
            if call not in results:
                args, kwargs = _replaced(self._calls[call], value_of)
                layer = self.layers[call.layer]
                results[call] = conversion.call(layer, self._weights[call.layer], *args, **kwargs)
        return [value_of(reference) for reference in wanted]

    def _in_order(self, wanted: list[Reference]) -> list[Reference]:
        inputs = {_call_of(port.reference) for port in self.inputs}
        sources: dict[Reference, list[Reference]] = {}
        waiting = [_call_of(each) for each in wanted]
        while waiting:
            call = waiting.pop()
            if call in sources or call in inputs:
                continue
            if call not in self._calls:
                raise ModelFileError(f"it takes a tensor of {call.layer!r:.200} that nothing gives")
            sources[call] = [_call_of(each) for each in _references(self._calls[call])]
            waiting += sources[call]
        try:
            return list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError:
            raise ModelFileError("its layers feed each other in a circle") from None

    def _wire_sequential(self) -> tuple[list[Port], list[Port]]:
        names = list(self.layers)
        if self.layers[names[0]]["class_name"] != "InputLayer":
            names.insert(0, f"{names[0]}_input")  # as Keras 2 calls it
        for previous, name in pairwise(names):
            self._calls[Reference(name)] = ([Reference(previous)], {})
        return [Port(names[0], Reference(names[0]))], [Port(names[-1], Reference(names[-1]))]

    def _wire_functional(self, config: Fields) -> tuple[list[Port], list[Port]]:
        is_keras_3 = False
        for name, layer in self.layers.items():
            for index, call in enumerate(layer["inbound_nodes"]):
                is_keras_3 |= isinstance(call, dict) and "args" in call
                self._calls[Reference(name, index)] = call_arguments(call)
        outputs = decoded(config["output_layers"])

        # A nested model's calls may be counted from 1, since building it was its call 0. Keras 3
        # counts so only in its list of outputs, and only for a Functional.
        references = [*_references(list(self._calls.values())), *_references(outputs)]
        counted_from_zero = {each.layer for each in references if each.call == 0}

        def renumbered(reference: Reference, is_output: bool = False) -> Reference:
            layer = self.layers[reference.layer]
            if len(layer["inbound_nodes"]) <= 1:
                return reference._replace(call=0)
            if is_keras_3:
                is_shifted = is_output and layer["class_name"] == "Functional"
            else:
                is_shifted = reference.layer not in counted_from_zero
            return reference._replace(call=reference.call - is_shifted)

        self._calls = _replaced(self._calls, renumbered)
        outputs = _replaced(outputs, lambda each: renumbered(each, is_output=True))
        taken = set(map(_call_of, _references([self._calls, outputs])))
        idle = [call.layer for call in self._calls if call not in taken]
        if idle:  # Keras saves no such call, so the numbers were misread
            raise ModelFileError(f"a call of {listed(idle)} leads to none of its outputs")
        return _ports(decoded(config["input_layers"])), _ports(outputs)


def nested_model(call: LayerCall, inputs: Any, mask: Any = None) -> Result:
    wiring = Wiring(call.layer, call.weights)
    call.ignore(*_SEQUENTIAL_SETTINGS, *_FUNCTIONAL_SETTINGS)  # Wiring has checked them
    tensors = tensors_in(list(_leaves(inputs)), [len(wiring.inputs)])
    masks = dict(enumerate(_leaves(mask)))
    for index, (port, x) in enumerate(zip(wiring.inputs, tensors, strict=True)):
        layer = wiring.layers.get(port.reference.layer)
        shape, type = declared_input(call.conversion, layer) if layer else (x.shape, x.type)
        if len(shape) != x.rank:
            raise ModelFileError(f"it takes {tuple(shape)}, and is given {x.shape}")
        tensors[index] = x.cast(type).masked(call.mask_of(x, masks.get(index)))
        if tensors[index].mask:
            call.conversion.lost_masks.discard(x.name)
    wanted = [port.reference for port in wiring.outputs]
    outputs = list(_leaves(wiring.run(call.conversion, tensors, wanted)))
    return outputs if len(outputs) > 1 else outputs[0]


def declared_input(conversion: ModelConversion, layer: Fields) -> tuple[list[int | None], int]:
    """An InputLayer's shape and element type."""
    with conversion.opened(layer, LayerWeights([])) as call:
        for unsupported in ("sparse", "ragged", "optional"):
            call.choice(unsupported, False, None)
        shape = call.setting("batch_shape", None) or call.setting("batch_input_shape")
        return shape, _element_type(call.setting("dtype"))


def _element_type(name: Any) -> int:
    """Floating-point inputs are all float32, in which the model is computed."""
    if "float" in name:
        return FLOAT
    if name != "bool" and not name.startswith(("int", "uint")):
        raise ModelFileError(f"it takes {name!r:.100}, and a model takes numbers")
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def is_model(layer: Fields) -> bool:
    return layer["class_name"] in MODEL_CLASSES and bool(layers_of(layer))


def _check_settings(model: Fields, known: set[str]) -> None:
    unknown = model["config"].keys() - known
    if unknown:
        raise ModelFileError(f"the model's setting {listed(sorted(unknown))} is not understood")


def _ports(references: Any) -> list[Port]:
    """They are named by their layers, or by their keys if the model has them in a dictionary."""
    if isinstance(references, dict):
        keys = sorted(references)
        return [Port(key, each) for key in keys for each in _references(references[key])]
    return [Port(each.layer, each) for each in _references(references)]


def _call_of(reference: Reference) -> Reference:
    return Reference(reference.layer, reference.call)


def _references(value: Any) -> list[Reference]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Reference)]


def _leaves(value: Any) -> Iterator[Any]:
    """In the order in which Keras flattens: a dictionary's by its sorted keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple) and not isinstance(value, Reference):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _replaced(value: Any, replacement: Callable[[Reference], Any]) -> Any:
    """The same lists and dictionaries, with each reference in them replaced."""
    if isinstance(value, Reference):
        return replacement(value)
    if isinstance(value, dict):
        return {key: _replaced(entry, replacement) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, replacement) for item in value]
    return value
