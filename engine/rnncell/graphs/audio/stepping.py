"""Cuts streams' samples into hops, and deals with unused samples, the latency and the end.

`forward`, streams in this process, stored streams and live sockets all come through here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rnncell.errors import FrameError, TensorError
from rnncell.graphs.audio.signature import (
    COUNTERS,
    OUT_LENGTH,
    UNUSED_COUNT,
    audio_stream_signature,
)
from rnncell.graphs.streaming.stepping import GraphStepper, checked_count, checked_lengths
from rnncell.model.audio.descriptor import Audio
from rnncell.model.audio.samples import END_OF_AUDIO, scaled_samples
from rnncell.model.number_types import Floats
from rnncell.model.signature import Array

_LEAST_STREAMS_TO_CHECK = 4  # for a steady step; with fewer, the check takes longer than it saves
_HAS_ENDED = "the stream has ended, so it takes no more samples"
_BAD_POSITION = "the state 'audio/position' is none that a stream of this model can have"


class _Advance(NamedTuple):
    """What a step does to one stream."""

    waiting: int  # unused samples, which come before the new ones
    new: int
    hops: int  # that run
    dropped: int  # from the start of their output
    counters: tuple[int, int, bool, int]  # afterwards, in the state's order

    @property
    def out_length(self) -> int:
        return self.counters[OUT_LENGTH]


_NO_ADVANCE = _Advance(0, 0, 0, 0, (0, 0, False, 0))


class SampleStepper:
    """`stepper` runs the rewritten graph, which takes one hop a frame."""

    def __init__(self, stepper: GraphStepper, audio: Audio) -> None:
        self.signature = signature = audio_stream_signature(stepper.signature, audio)
        self._stepper = stepper
        self._may_fail = stepper.may_fail
        self._steady_position = np.array([0, audio.latency, 0], np.float32)
        self._hop_name = signature.hops.frames.main_input
        self._hops_state_size = signature.hops.state_size
        self._hop = audio.hop
        self._latency = audio.latency
        self._gives_samples = audio.gives_samples

    def step(
        self, inputs: Mapping[str, Array], states: Floats, lengths: Sequence[int] | None
    ) -> Array:
        """From (N, S, 1) samples to (M, S) samples or (M, S, K) values, padded with zeros."""
        streams = checked_count(states, self.signature.state_size)
        samples = self._checked_samples(inputs, streams)
        if lengths is None:
            lengths = [len(samples)] * streams
        else:
            lengths = checked_lengths(lengths, len(samples), streams).tolist()
        if streams >= _LEAST_STREAMS_TO_CHECK and self._is_steady(samples, states, lengths):
            return self._step_steadily(samples, states, lengths)
        return self._step_each(samples, states, lengths)

    def _is_steady(self, samples: Floats, states: Floats, lengths: Sequence[int]) -> bool:
        """Whether all streams are past their latency and only add whole hops, as live calls do."""
        ends = np.array(lengths)
        if (
            self._may_fail
            or not len(samples)
            or len(samples) % self._hop
            or (ends % self._hop).any()
        ):
            return False
        if (states[:, UNUSED_COUNT:OUT_LENGTH] != self._steady_position).any():
            return False
        return END_OF_AUDIO not in samples[ends - 1, np.arange(len(ends))]

    def _step_steadily(self, samples: Floats, states: Floats, lengths: Sequence[int]) -> Array:
        """What `_step_each` does then, with no Python for each stream."""
        counts = np.array(lengths) // self._hop
        hops = samples.reshape(-1, self._hop, len(states))[: counts.max()].swapaxes(1, 2)
        out = self._run(hops, states, counts.tolist())
        states[:, OUT_LENGTH] = lengths if self._gives_samples else counts
        return _end_to_end(out) if self._gives_samples else out

    def _run(self, hops: Floats, states: Floats, counts: list[int]) -> Array:
        is_ragged = counts.count(len(hops)) < len(counts)
        own_states = states[:, : self._hops_state_size]
        return self._stepper.step({self._hop_name: hops}, own_states, counts if is_ragged else None)

    def _step_each(self, samples: Floats, states: Floats, lengths: Sequence[int]) -> Array:
        causes: dict[int, str] = {}
        advances = []
        for row, position in enumerate(states[:, UNUSED_COUNT:OUT_LENGTH].tolist()):
            waiting, dropped, has_ended = position
            length = lengths[row]
            if has_ended or not (0 <= waiting < self._hop and 0 <= dropped <= self._latency):
                causes[row] = _HAS_ENDED if has_ended else _BAD_POSITION
                advances.append(_NO_ADVANCE)
            else:
                is_end = length > 0 and samples.item(length - 1, row) == END_OF_AUDIO
                advances.append(self._advance(int(waiting), int(dropped), length - is_end, is_end))

        counts = [advance.hops for advance in advances]
        most = max(counts, default=0)
        hops = self._hops(samples, states, advances, most)
        try:
            out = self._run(hops[:most], states, counts)
        except FrameError as error:
            causes |= error.causes
            out = error.out
            advances = [_NO_ADVANCE if row in causes else a for row, a in enumerate(advances)]

        for row, advance in enumerate(advances):
            if row not in causes:
                states[row, self._hops_state_size : -COUNTERS] = hops[advance.hops, row]
                states[row, -COUNTERS:] = advance.counters
        if self._gives_samples:
            out = self._aligned(out, advances)
        if causes:
            ended = [row for row, cause in causes.items() if cause == _HAS_ENDED]
            raise FrameError(causes, out, ended)
        return out

    def _checked_samples(self, inputs: Mapping[str, Array], streams: int) -> Floats:
        """As (N, S)."""
        if len(inputs) != 1 or "x" not in inputs:
            self.signature.frames.check_inputs(inputs)
        x = inputs["x"]
        if type(x) is not np.ndarray or x.dtype != np.float32:
            x = scaled_samples(x)
        if x.shape[1:] != (streams, 1):
            raise TensorError(f"x must have shape (samples, {streams}, 1), got {x.shape}")
        return x[:, :, 0]

    def _advance(self, waiting: int, dropped: int, new: int, is_end: bool) -> _Advance:
        hop = self._hop
        total = waiting + new
        if is_end:  # zeros follow, until every sample has its output
            hops = -(-(total + self._latency) // hop)
            left = 0
        else:
            hops, left = divmod(total, hop)
        dropping = min(self._latency - dropped, hops * hop)
        if not self._gives_samples:
            out_length = hops
        elif is_end:
            out_length = total + dropped
        else:
            out_length = hops * hop - dropping
        return _Advance(
            waiting, new, hops, dropping, (left, dropped + dropping, is_end, out_length)
        )

    def _hops(
        self, samples: Floats, states: Floats, advances: Sequence[_Advance], most: int
    ) -> Floats:
        """(most + 1, S, hop). After the hops that a stream runs comes what it leaves unused."""
        joined = np.zeros((len(states), (most + 1) * self._hop), np.float32)
        joined[:, : self._hop] = states[:, self._hops_state_size : -COUNTERS]
        for row, (waiting, new, *_) in enumerate(advances):
            joined[row, waiting : waiting + new] = samples[:new, row]
        return joined.reshape(len(states), most + 1, self._hop).swapaxes(0, 1)

    def _aligned(self, hops: Floats, advances: Sequence[_Advance]) -> Floats:
        """From (T, S, hop) to (M, S), without the latency and without an end's padding."""
        out = _end_to_end(hops)
        longest = 0
        for row, advance in enumerate(advances):
            length = advance.out_length
            if length != advance.hops * self._hop:
                out[:length, row] = out[advance.dropped : advance.dropped + length, row]
                out[length:, row] = 0
            longest = max(longest, length)
        return out[:longest]


def _end_to_end(hops: Floats) -> Floats:
    """From (T, S, hop) to (T * hop, S)."""
    count, streams, hop = hops.shape
    return hops.swapaxes(1, 2).reshape(count * hop, streams)
