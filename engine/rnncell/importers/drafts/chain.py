"""Collects a model's layers, in the order in which they act, into the draft of a cell."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from rnncell.errors import DescriptorError, ModelFileError
from rnncell.importers.drafts.recurrent import stacked
from rnncell.importers.drafts.widening import widened
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.layers import RESHAPING, BaseLayer, Frame, Layer

_LAYER: TypeAdapter[BaseLayer] = TypeAdapter(Layer)


class LayerChain:
    """Layers are kept as their fields, with arrays where the descriptor will have names."""

    def __init__(self, width: int) -> None:
        self.x_size = width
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
            frame = Frame(top["hidden_size"] * (2 if top["direction"] == "bidirectional" else 1))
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
        return self.layers[-1] if self.layers and self.layers[-1]["type"] in types else None

    def add(self, type: str, **fields: Any) -> None:
        self.layers.append({"type": type} | {k: v for k, v in fields.items() if v is not None})

    def add_embedding(self, weight: Array) -> None:
        rows, width = weight.shape
        self.add("embedding", vocabulary_size=rows, output_size=width, weight=weight)

    def add_dense(self, weight: Array, bias: Array | None = None) -> None:
        """`weight` is (inputs, outputs)."""
        inputs, outputs = weight.shape
        self.add("dense", input_size=inputs, output_size=outputs, weight=weight.T, bias=bias)

    def add_scale(self, scale: Array | float) -> None:
        if (last := self.ends_in("layer_norm")) and not last.keys() & {"weight", "bias"}:
            last["weight"] = self._per_feature(scale)
        elif np.any(scale != 1):
            self.add("scale", scale=self._per_feature(scale))

    def add_shift(self, shift: Array | float) -> None:
        """Where it can be, it becomes the bias of the layer before."""
        if (last := self.ends_in("dense", "layer_norm")) and "bias" not in last:
            last["bias"] = self._per_feature(shift)
        elif (last := self.ends_in("scale")) and "shift" not in last:
            last["shift"] = self._per_feature(shift)
        elif np.any(shift):
            self.add("scale", shift=self._per_feature(shift))

    def add_standardization(self, mean: Array, deviation: Array) -> None:
        """(x - mean) / deviation. One layer would lose digits where the mean is large."""
        self.add_shift(-mean)
        self.add_scale(1 / deviation.astype(np.float64))

    def add_recurrent(self, name: str, part: Draft) -> None:
        if self.after:
            raise ModelFileError(
                f"a {self.after[0]['type']} layer stands between it and {self.parts[-1][0]!r}, "
                "and the recurrent layers of a cell follow each other directly"
            )
        self.parts.append((name, part))

    def draft(self, batch_first: bool) -> Draft:
        parts, after = widened(self.parts, self.after)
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
                arrays |= {named[k]: v for k, v in layer.items() if isinstance(v, np.ndarray)}
        return replace(stack, fields=fields, layer_arrays=arrays, sources=frozenset())

    def _per_feature(self, values: Array | float) -> Array:
        return np.broadcast_to(np.ravel(values), self.frame.width)


def _named(layer: Fields, path: str) -> Fields:
    return {k: path + k if isinstance(v, np.ndarray) else v for k, v in layer.items()}
