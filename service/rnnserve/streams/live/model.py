"""A model as live streams run it: rows of bytes in, and rows of bytes out."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

import rnncell
from rnncell.model.signature import width_of
from rnnserve.models import arrays
from rnnserve.models.served import ServedModel
from rnnserve.streams.live.formats import SampleFormat
from rnnserve.support.failures import as_problem
from rnnserve.support.resources.offload import COST_OF_VALUE
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array

_EXACT_IDS = 2**24  # float32 holds every whole number below it
_END_MARKER = rnncell.as_samples(np.empty(0, np.float32), end=True).item()


class Chunk(NamedTuple):
    """What one stream gives to a batch."""

    frames: int
    data: bytearray  # whole frames, unless it is the end of audio
    is_end: bool
    input_format: SampleFormat
    output_format: SampleFormat
    state: Array  # (1, state_size), which a step changes


class LiveModel:
    """A step's input is one step of each of the model's inputs, end to end.

    Streams run in whole frames. A frame is one step, or for audio a hop of steps of one sample.
    """

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.signature = served.model.stream_signature
        self.audio = self.signature.audio
        self.gives_samples = self.audio is not None and self.audio.gives_samples
        self.frame_steps = self.audio.hop if self.audio else 1

        frames = self.signature.frames
        self._columns: dict[str, slice] = {}
        self.input_size = 0  # numbers in a step
        for name, spec in frames.inputs.items():
            self._columns[name] = slice(self.input_size, self.input_size + width_of(spec))
            self.input_size += width_of(spec)
        self.output_size = width_of(frames.outputs[frames.main_output])

        self.frame_cost = self.signature.cost(self.frame_steps, 1)
        self.frame_values = self.frame_steps * self.input_size + self.frame_cost.values
        self.frame_work = self.frame_cost.work + self.frame_values * COST_OF_VALUE

    def advance(self, chunks: Sequence[Chunk]) -> list[bytes | Problem]:
        """Each chunk's output. If the batch fails, halves of it run until the bad one is alone."""
        try:
            return list(self._advance_all(chunks))
        except (Problem, rnncell.TensorError) as error:
            if len(chunks) == 1:
                return [as_problem(error).detached()]
        half = len(chunks) // 2
        return self.advance(chunks[:half]) + self.advance(chunks[half:])

    def _advance_all(self, chunks: Sequence[Chunk]) -> list[bytes]:
        """If it raises, no state has changed."""
        x, lengths = self._gather(chunks)
        states = np.concatenate([chunk.state for chunk in chunks])
        is_ragged = min(lengths) < len(x)
        out = self.served.model.step(self._inputs(x), states, lengths if is_ragged else None)
        if not arrays.is_modest(out):
            arrays.finite_result("the output", out)
        for chunk, state in zip(chunks, states, strict=True):
            chunk.state[0] = state
        main_output = out[..., : self.output_size] if out.ndim == 3 else out
        return self._scatter(chunks, main_output, self.signature.out_lengths(states) or lengths)

    def _gather(self, chunks: Sequence[Chunk]) -> tuple[Array, list[int]]:
        """(steps, streams, input_size), zero after the short chunks, and the chunks' steps."""
        lengths = [
            len(chunk.data) // (self.input_size * chunk.input_format.size) + chunk.is_end
            for chunk in chunks
        ]
        width = max(lengths) * self.input_size
        x = np.empty((len(chunks), width), np.float32)
        for format, rows in _rows_by([chunk.input_format for chunk in chunks]).items():
            padded = [chunks[row].data.ljust(width * format.size, format.silence) for row in rows]
            x[rows] = format.decode(b"".join(padded)).reshape(len(rows), width)

        if self.audio:
            rnncell.as_samples(x.ravel())  # which refuses what is no audio
            for row, chunk in enumerate(chunks):
                if chunk.is_end:
                    x[row, lengths[row] - 1] = _END_MARKER
        elif not (arrays.is_modest(x) or arrays.is_finite(x)):
            raise arrays.not_finite("the input")
        return x.reshape(len(chunks), -1, self.input_size).swapaxes(0, 1), lengths

    def _inputs(self, x: Array) -> dict[str, Array]:
        if self.audio:  # the engine takes a stream at a time, so this order suits it
            return {self.signature.frames.main_input: x}
        inputs = {}
        for name, spec in self.signature.frames.inputs.items():
            values = x[..., self._columns[name]].reshape(*x.shape[:2], *map(int, spec.shape))
            if spec.dtype != "float32":
                values = _as_ids(values, spec.vocabulary_size or _EXACT_IDS)
            inputs[name] = np.ascontiguousarray(values)
        return inputs

    def _scatter(self, chunks: Sequence[Chunk], out: Array, lengths: list[int]) -> list[bytes]:
        outputs = [b""] * len(chunks)
        by_stream = out.swapaxes(0, 1)
        for format, rows in _rows_by([chunk.output_format for chunk in chunks]).items():
            data = format.encode(by_stream[rows]).tobytes()
            step_bytes = self.output_size * format.size
            for place, row in enumerate(rows):
                start = place * len(out) * step_bytes
                outputs[row] = data[start : start + lengths[row] * step_bytes]
        return outputs


def _rows_by(formats: Iterable[SampleFormat]) -> dict[SampleFormat, list[int]]:
    rows = defaultdict(list)
    for row, format in enumerate(formats):
        rows[format].append(row)
    return rows


def _as_ids(values: Array, count: int) -> Array:
    if not np.all((values >= 0) & (values < count) & (values == np.floor(values))):
        raise Problem("invalid_tensor", f"the input must hold whole ids from 0 to {count - 1}")
    return values.astype(np.int64)
