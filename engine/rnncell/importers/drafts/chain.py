"""Collects a model's layers, in the order in which they act, into the draft of a cell."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from rnncell.errors import DescriptorError, ModelFileError
from rnncell.importers.drafts.recurrent import stacked
from rnncell.importers.drafts.widening import widened
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.layers import RESHAPING, BaseLayer, Frame, Layer

_LAYER: TypeAdapter[BaseLayer] = TypeAdapter(Layer)


class LayerChain:
    """Layers are kept as their fields, with arrays where the descriptor will have names."""

    def __init__(self, width: int, file_bytes: int) -> None:
        self.x_size = width
        self._budget = SizeBudget(file_bytes)  # layers can share a tensor, which a cell then copies
        self.before: list[Fields] = []
        self.parts: list[tuple[str, Draft]] = []
        self.after: list[Fields] = []

    @property
    def layers(self) -> list[Fields]:
        """The list that a new layer would join."""
        return self.after if self.parts else self.before

    @property
    def frame(self) -> Frame:
        """What the chain gives so far."""
        frame = Frame(self.x_size)
        if self.parts:
            top = self.parts[-1][1].fields
            directions = 2 if top["direction"] == "bidirectional" else 1
            frame = Frame(top["hidden_size"] * directions)
        for fields in self.layers:
            try:
                frame = _LAYER.validate_python(_named(fields, "")).output(frame)
            except ValidationError as error:
                raise ModelFileError(str(DescriptorError.summarizing(error))) from None
            except ValueError as error:
                raise ModelFileError(f"as a {fields['type']} layer: {error}") from None
        return Frame(1) if self.ends_in("argmax") else frame

    def ends_in(self, *types: str) -> Fields | None:
        """The last layer, if it is of one of these types."""
        if self.layers and self.layers[-1]["type"] in types:
            return self.layers[-1]
        return None

    def add(self, type: str, **fields: Any) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        for array in _arrays(given).values():
            self._budget.spend(tensor_bytes(array.shape), f"the weights of a {type} layer")
        self.layers.append({"type": type} | given)

    def add_embedding(self, weight: Array) -> None:
        rows, width = weight.shape
        self.add("embedding", vocabulary_size=rows, output_size=width, weight=weight)

    def add_dense(self, weight: Array, bias: Array | None = None) -> None:
        """`weight` is (inputs, outputs)."""
        inputs, outputs = weight.shape
        self.add("dense", input_size=inputs, output_size=outputs, weight=weight.T, bias=bias)

    def add_scale(self, scale: Array | float) -> None:
        last = self.ends_in("layer_norm")
        if last and "weight" not in last and "bias" not in last:
            last["weight"] = self._per_feature(scale)
        elif np.any(scale != 1):
            self.add("scale", scale=self._per_feature(scale))

    def add_shift(self, shift: Array | float) -> None:
        """Where it can be, it becomes the bias of the layer before."""
        last = self.ends_in("dense", "layer_norm", "scale")
        field = "shift" if self.ends_in("scale") else "bias"
        if last and field not in last:
            last[field] = self._per_feature(shift)
        elif np.any(shift):
            self.add("scale", shift=self._per_feature(shift))

    def add_recurrent(self, name: str, part: Draft) -> None:
        if self.after:
            raise ModelFileError(
                f"a {self.after[0]['type']} layer stands between it and {self.parts[-1][0]!r}, "
                "and the recurrent layers of a cell follow each other directly"
            )
        self.parts.append((name, part))

    def draft(self, batch_first: bool) -> Draft:
        parts, after = widened(self.parts, self.after, self._budget)
        stack = stacked(parts)
        fields: Fields = stack.fields | {"activation_format": "ntc" if batch_first else "tnc"}
        arrays: Arrays = {}
        types = [layer["type"] for layer in self.before]
        if "embedding" not in types and any(kind in RESHAPING for kind in types):
            fields["frame_size"] = self.x_size
        for side, layers in (("input_layers", self.before), ("output_layers", after)):
            fields[side] = []
            for index, layer in enumerate(layers):
                named = _named(layer, f"{side}.{index}.")
                fields[side].append(named)
                arrays |= {named[field]: array for field, array in _arrays(layer).items()}
        return replace(stack, fields=fields, layer_arrays=arrays)

    def _per_feature(self, values: Array | float) -> Array:
        return np.broadcast_to(np.ravel(values), self.frame.width)


def _arrays(layer: Fields) -> Arrays:
    return {field: value for field, value in layer.items() if isinstance(value, np.ndarray)}


def _named(layer: Fields, path: str) -> Fields:
    """The layer's fields, with a name in place of each array."""
    return layer | {field: path + field for field in _arrays(layer)}
