"""The forms that numbers take on a live socket. Full scale is 1 in all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnnserve.wire.tensors import Array

_FULL_SCALE = np.float32(2**15)  # of 16-bit samples
_MULAW_BIAS = 132  # with which every segment of G.711 begins at a power of two


@dataclass(frozen=True, eq=False)
class SampleFormat:
    size: int  # of one number, in bytes
    silence: bytes  # the byte of which it is made
    decode: Callable[[bytes | bytearray], Array]  # to float32
    encode: Callable[[Array], Array]


def _decode_f32(data: bytes | bytearray) -> Array:
    return np.frombuffer(data, "<f4")


def _encode_f32(values: Array) -> Array:
    return values.astype("<f4", copy=False)


def _decode_s16(data: bytes | bytearray) -> Array:
    samples: Array = np.frombuffer(data, "<i2") / _FULL_SCALE
    return samples


def _encode_s16(samples: Array) -> Array:
    clipped = np.minimum(np.maximum(samples, -1), 1 - 1 / _FULL_SCALE)  # np.clip is slower
    codes: Array = np.rint(clipped * _FULL_SCALE).astype("<i2")
    return codes


def _mulaw_levels() -> Array:
    """The 16-bit value of each code. A code is the complement of sign, segment and step."""
    bits = 255 - np.arange(256)
    segment = (bits >> 4) & 7
    step = bits & 15
    magnitude = ((8 * step + _MULAW_BIAS) << segment) - _MULAW_BIAS
    levels: Array = np.where(bits & 128, -magnitude, magnitude)
    return levels


def _mulaw_codes() -> Array:
    """The code of each 16-bit value, at the value's own index. Negative ones index from the end."""
    values = np.arange(2**16).astype(np.int16).astype(int)
    biased = np.minimum(np.abs(values) + _MULAW_BIAS, 2**15 - 1)
    segment = np.log2(biased).astype(int) - 7
    step = (biased >> (segment + 3)) & 15
    bits = np.where(values < 0, 128, 0) | (segment << 4) | step
    return np.asarray(255 - bits, np.uint8)


_MULAW_SAMPLES = _mulaw_levels().astype(np.float32) / _FULL_SCALE
_MULAW_CODES = _mulaw_codes()


def _decode_mulaw(data: bytes | bytearray) -> Array:
    return _MULAW_SAMPLES.take(np.frombuffer(data, np.uint8))


def _encode_mulaw(samples: Array) -> Array:
    return _MULAW_CODES.take(_encode_s16(samples))


F32 = SampleFormat(4, b"\0", _decode_f32, _encode_f32)
FORMATS = {
    "f32": F32,
    "s16": SampleFormat(2, b"\0", _decode_s16, _encode_s16),
    "mulaw": SampleFormat(1, b"\xff", _decode_mulaw, _encode_mulaw),
}
