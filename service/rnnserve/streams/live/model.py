"""A model as live streams run it: rows of bytes in, and rows of bytes out."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

import rnncell
from rnnserve.models import arrays
from rnnserve.models.served import ServedModel
from rnnserve.streams.live.formats import SampleFormat
from rnnserve.support.failures import as_problem
from rnnserve.support.resources.offload import COST_OF_VALUE
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array

_EXACT_IDS = 2**24  # float32 holds every whole number below it


class Chunk(NamedTuple):
    """Whole frames of one stream."""

    frames: int
    data: bytearray
    input_format: SampleFormat
    output_format: SampleFormat
    state: Array  # (1, state_size), which a step changes


class LiveModel:
    """An input frame is one frame of each of the model's inputs, end to end."""

    def __init__(self, served: ServedModel) -> None:
        self.served = served
        self.signature = served.model.stream_signature
        self.audio = getattr(self.signature, "audio", None)
        frames = self.signature.frames
        self._columns: dict[str, slice] = {}
        self.input_size = 0
        for name, spec in frames.inputs.items():
            start = self.input_size
            self.input_size += math.prod(map(int, spec.shape))
            self._columns[name] = slice(start, self.input_size)
        self.output_size = math.prod(map(int, frames.outputs[frames.main_output].shape))
        # To its caller, audio has no frames: it comes a sample at a time.
        self.gives_samples = self.audio is not None and self.audio.gives_samples
        self.caller_input_size = 1 if self.audio else self.input_size
        self.caller_output_size = 1 if self.gives_samples else self.output_size
        values = self.input_size + self.output_size
        self.frame_work = served.frames.work + values * COST_OF_VALUE

    def advance(self, chunks: Sequence[Chunk]) -> list[bytes | Problem]:
        """Each chunk's output. One that fails takes no other with it."""
        try:
            return list(self._advance_all(chunks))
        except (Problem, rnncell.TensorError) as error:
            if len(chunks) == 1:
                return [as_problem(error).detached()]
        half = len(chunks) // 2
        return self.advance(chunks[:half]) + self.advance(chunks[half:])

    def _advance_all(self, chunks: Sequence[Chunk]) -> list[bytes]:
        """If it raises, no state has changed."""
        lengths = [chunk.frames for chunk in chunks]
        steps = max(lengths)
        inputs = self._inputs(self._gather(chunks, steps))
        states = np.concatenate([chunk.state for chunk in chunks])
        out = self.served.model.step(inputs, states, lengths if min(lengths) < steps else None)
        if not arrays.is_modest(out):
            arrays.finite_result("the output", out)
        for chunk, state in zip(chunks, states, strict=True):
            chunk.state[0] = state
        main_output = out.reshape(steps, len(chunks), -1)[..., : self.output_size]
        return self._scatter(chunks, main_output)

    def _gather(self, chunks: Sequence[Chunk], steps: int) -> Array:
        """(steps, streams, input_size), zero after the short chunks."""
        x = np.empty((steps, len(chunks), self.input_size), np.float32)
        for format, rows in _rows_by(chunk.input_format for chunk in chunks).items():
            size = steps * self.input_size * format.size
            filler = format.silence[:1]
            data = b"".join([chunks[row].data.ljust(size, filler) for row in rows])
            x[:, rows] = format.decode(data).reshape(len(rows), steps, -1).swapaxes(0, 1)
        if not (arrays.is_modest(x) or arrays.is_finite(x)):
            raise arrays.not_finite("the input")
        return x

    def _inputs(self, x: Array) -> dict[str, Array]:
        inputs = {}
        for name, spec in self.signature.frames.inputs.items():
            values = x[..., self._columns[name]].reshape(*x.shape[:2], *map(int, spec.shape))
            if spec.dtype != "float32":
                values = _as_ids(values, spec.vocabulary_size or _EXACT_IDS)
            inputs[name] = np.ascontiguousarray(values)
        return inputs

    def _scatter(self, chunks: Sequence[Chunk], out: Array) -> list[bytes]:
        outputs = [b""] * len(chunks)
        by_stream = out.swapaxes(0, 1)
        for format, rows in _rows_by(chunk.output_format for chunk in chunks).items():
            data = format.encode(by_stream[rows]).tobytes()
            frame_bytes = self.output_size * format.size
            for start, row in zip(range(0, len(data), len(out) * frame_bytes), rows, strict=True):
                outputs[row] = data[start : start + chunks[row].frames * frame_bytes]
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
