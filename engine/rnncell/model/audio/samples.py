"""What counts as samples. Every way in to an audio model comes through here."""

import numpy as np

from rnncell.errors import TensorError
from rnncell.model.number_types import Floats, Quantized, as_array, as_float32

# Full scale is 1. Floats may pass it, but 36 dB more can only be PCM that nobody scaled.
LOUDEST = 64.0
# Follows a stream's last sample. As a part of the input, the end is stored and repeated with it.
END_OF_AUDIO = 1024.0
ONLY_AUDIO_ENDS = "`end` is for audio models: this model holds no output back"

_FULL_SCALE = {"int8": 2**7, "uint8": 2**7, "int16": 2**15, "int32": 2**31}


def as_samples(x: object, end: bool = False) -> Floats:
    """One channel of audio as a stream takes it: (N, 1), with the end marked if it is one."""
    samples = scaled_samples(x)
    check_one_channel(samples.shape)
    if end:
        samples = np.append(samples, np.float32(END_OF_AUDIO))
    return samples.reshape(-1, 1)


def check_one_channel(shape: tuple[int, ...]) -> None:
    if len(shape) != 1 and shape[1:] != (1,):
        raise TensorError(f"x must be one channel of samples, (N); got shape {shape}")


def scaled_samples(x: object) -> Floats:
    """Samples of any shape, as float32 within ±1. Integer PCM is scaled by its type."""
    if not isinstance(x, Quantized):
        x = array = as_array("x", x)
        if array.dtype.kind in "iu":
            return _scaled_integers(array)
    samples = as_float32("x", x)
    peak = np.abs(samples).max(initial=0)
    if peak <= LOUDEST:
        return samples
    if not np.isfinite(peak):
        raise TensorError("x holds NaN or infinity")
    raise TensorError(
        f"x holds a sample of size {peak:g}, where full scale is 1: scale it, or give PCM in "
        "its own type, such as int16"
    )


def _scaled_integers(pcm: np.ndarray) -> Floats:
    samples = pcm.astype(np.float32, order="C")
    full_scale = _FULL_SCALE.get(pcm.dtype.name)
    if full_scale is None:
        if not samples.any():  # JavaScript writes silence so. A 1 could be faint PCM, or full scale
            return samples
        raise TensorError(
            f"x is {pcm.dtype.name}, which does not tell its full scale: give floats within ±1, "
            f"or PCM as one of {', '.join(_FULL_SCALE)}"
        )
    if pcm.dtype == np.uint8:  # silence is 128, as in WAV files
        samples -= full_scale
    samples /= full_scale
    return samples
