"""One live stream of a model, in this process."""

import copy
from collections.abc import Mapping
from typing import Any, Self, Unpack

import numpy as np
from numpy import ndarray

from rnncell.errors import TensorError, UnknownTensorError, listed
from rnncell.generation.generator import Generated, Generator
from rnncell.generation.options import GenerateArguments, GenerationOptions
from rnncell.model.audio.samples import ONLY_AUDIO_ENDS, as_samples
from rnncell.model.number_types import as_array, as_float32, as_indices
from rnncell.model.signature import Array, Model, TensorSpec

_FLOAT32 = np.dtype(np.float32)


class LocalStream:
    """Its outputs have the same bits however its input is cut. One thread at a time may use it."""

    def __init__(self, model: Model, states: Mapping[str, object] | None = None) -> None:
        self._model = model
        self._signature = model.stream_signature
        self._frames = self._signature.frames
        self._main_input, self._main_frame = next(iter(self._frames.inputs.items()))
        self._has_further_inputs = len(self._frames.inputs) > 1
        self._has_further_outputs = len(self._frames.outputs) > 1
        self._row = self._row_of(states or {})
        self._latest: Array | None = None  # the last frame of output, from which `generate` goes on
        self.seq = 0  # how many steps it has taken
        self.out: Array | None = None  # the latest step's main output
        self.outputs: dict[str, Array] = {}  # and its further outputs

    def step(
        self, x: object, inputs: Mapping[str, object] | None = None, *, end: bool = False
    ) -> Array:
        """Advance by a chunk, (T, C) or (T) ids, and return its (T, K).

        `inputs` holds the model's further inputs, each (T, C). A refused chunk changes nothing.
        An audio model takes any number of samples. With `end`, it gives all that it still owes.
        """
        if self._signature.audio:
            x = as_samples(x, end)
        elif end:
            raise TensorError(ONLY_AUDIO_ENDS)
        chunks = {self._main_input: _chunk("x", x, self._main_frame)}
        if inputs or self._has_further_inputs:
            self._add_further(chunks, inputs or {})
        out = self._model.step(chunks, self._row)[:, 0]
        if len(out):
            self._latest = out[-1:].copy()
        if self._has_further_outputs:
            self.outputs = self._signature.named_outputs(out)
            out = self.outputs.pop(self._frames.main_output)
        self.seq += 1
        self.out = out
        return out

    def generate(
        self, x: object = None, *, steps: int, **options: Unpack[GenerateArguments]
    ) -> Generated:
        """Go on by feeding the output back, after a further prompt `x`. It does not move."""
        generator = Generator(self._model, GenerationOptions(steps, **options))
        return generator.from_stream(self._row, self._latest, x)

    def _add_further(self, chunks: dict[str, Array], inputs: Mapping[str, object]) -> None:
        if self._main_input in inputs:
            raise TensorError(f"{self._main_input!r:.260} is the main input: give it as x")
        self._frames.check_inputs([self._main_input, *inputs])
        for name, value in inputs.items():
            label = f"{name!r:.260}"
            array = as_array(label, value)
            if array.dtype.kind == "b":
                array = array.astype(_FLOAT32)
            if array.ndim == 1:  # a width of 1 may be left out
                array = array[:, None]
            chunks[name] = _chunk(label, array, self._frames.inputs[name])

    @property
    def states(self) -> dict[str, Array]:
        """Copies, by their inputs' names. Assigning sets those given, and zeroes the others."""
        views = self._signature.state_views(self._row)
        return {name: view[0, ...].copy() for name, view in views.items()}

    @states.setter
    def states(self, states: Mapping[str, object]) -> None:
        self._row = self._row_of(states)
        self._latest = None

    def _row_of(self, states: Mapping[str, object]) -> Array:
        row = np.zeros((1, self._signature.state_size), _FLOAT32)
        views = self._signature.state_views(row)
        for name, value in states.items():
            label = f"{name!r:.260}"
            if name not in views:
                raise UnknownTensorError(f"there is no state {label}, only {listed(views)}")
            array = as_float32(label, value)
            shape = views[name].shape[1:]
            if array.shape != shape:
                raise TensorError(f"the state {label} must have shape {shape}, got {array.shape}")
            views[name][0] = array
        return row

    def fork(self) -> Self:
        """A new stream that begins with this one's state."""
        other = copy.copy(self)
        other._row = self._row.copy()
        other.seq = 0
        other.out = None
        other.outputs = {}
        return other


def _chunk(label: str, value: Any, frame: TensorSpec) -> Array:
    """As (steps, 1, *frame)."""
    if not frame.shape:
        value = as_indices(label, value)
    elif type(value) is not ndarray or value.dtype != _FLOAT32:
        value = as_float32(label, value)
    if value.shape[1:] != frame.shape or not value.ndim:
        expected = f"(T, {frame.shape[0]})" if frame.shape else "(T) ids"
        raise TensorError(f"{label} must be {expected}, got shape {value.shape}")
    chunk: Array = value[:, None]
    return chunk
