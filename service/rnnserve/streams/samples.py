"""A step's x as audio. Only its stream's model tells that x is samples, and not ids or frames."""

from collections.abc import Sequence

import numpy as np

import rnncell
from rnncell.model.audio.samples import END_OF_AUDIO, LOUDEST, scaled_samples
from rnnserve.streams.pending import PendingStep
from rnnserve.wire.problems import Problem


def make_room_for_ends(step: PendingStep, ends: Sequence[bool]) -> None:
    """An end follows its stream's samples as one more, and makes it another step than without."""
    x = step.inputs["x"]
    step.inputs["x"] = np.concatenate([x, np.zeros((1, *x.shape[1:]), x.dtype)])
    step.steps += 1
    step.ending = [row for row, is_end in enumerate(ends) if is_end]
    for row in step.ending:
        step.lengths[row] += 1
        step.digests[row] ^= 1


def take_as_samples(step: PendingStep) -> None:
    """Make x what an audio model takes. A stream whose samples are bad fails alone."""
    x = step.inputs["x"]
    streams = step.rows
    if x.shape[2:] not in ((), (1,)):
        detail = f"x must be one channel of samples, with no axis for channels; got {x.shape[2]}"
        raise Problem("invalid_tensor", detail)
    samples = x.reshape(step.steps, streams).astype(np.float32)
    if step.sent_integers is not None:
        pcm = step.sent_integers.reshape(-1, streams)
        samples[: len(pcm)] = scaled_samples(pcm)

    is_good = np.abs(samples).max(axis=0, initial=0) <= LOUDEST
    for row in np.flatnonzero(~is_good).tolist():
        try:
            scaled_samples(samples[:, row])
        except rnncell.TensorError as error:
            step.errors.setdefault(row, Problem("invalid_tensor", str(error)))
    for row in step.ending:
        samples[step.lengths[row] - 1, row] = END_OF_AUDIO
    step.inputs["x"] = samples[:, :, None]
    step.out_lengths = [0] * streams
