"""Fourier transforms. The last axis holds a real part, and an imaginary one if its size is 2."""

import numpy as np

from rnncell.cpu.slots.building import fourier
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, operator
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import GraphTensor, constant, pad, positions


@operator("DFT")
def dft(
    x: GraphTensor,
    dft_length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    call: Call,
) -> GraphTensor:
    if axis is None:
        axis = 1 if call.opset < 20 else -2
    axis = range(x.ndim)[axis]
    if axis == x.ndim - 1:
        raise NotTraceable("its axis is that of the real and imaginary parts")
    x = x.moveaxis(axis, -2)
    if inverse and onesided:
        result = _real_inverse(x, 2 * (x.shape[-2] - 1) if dft_length is None else dft_length)
    else:
        length = x.shape[-2] if dft_length is None else dft_length
        result = _transform(_resized(x, length), bool(inverse), bool(onesided))
    return result.moveaxis(-2, axis)


@operator("STFT")
def stft(
    signal: GraphTensor,
    frame_step: int,
    window: GraphTensor | None = None,
    frame_length: int | None = None,
    *,
    onesided: int = 1,
) -> GraphTensor:
    if signal.ndim == 2:  # as PyTorch exports a real signal
        signal = signal[..., None]
    if frame_length is None:
        if window is None:
            raise NotTraceable("it has neither a window nor a frame length")
        frame_length = window.size
    count = (signal.shape[1] - frame_length) // frame_step + 1
    samples = positions(count)[:, None] * frame_step + positions(frame_length)
    frames = signal.take(samples.known(), 1)
    if window is not None:
        frames = frames * window.reshape(frame_length, 1)
    return _transform(frames, inverse=False, onesided=bool(onesided))


def _resized(x: GraphTensor, length: int) -> GraphTensor:
    if length < 1:
        raise NotTraceable(f"its length is {length}")
    return pad(x[..., :length, :], -2, 0, max(length - x.shape[-2], 0))


def _transform(x: GraphTensor, inverse: bool, onesided: bool) -> GraphTensor:
    length, parts = x.shape[-2:]
    if parts not in (1, 2):
        raise NotTraceable(f"its last axis has size {parts}, where 1 is real and 2 is complex")
    if onesided and parts == 2:
        raise NotTraceable("a one-sided transform needs a real signal")
    spectrum = GraphTensor(fourier.dft(current().builder.tensor(x.data), inverse), x.dtype)
    return spectrum[..., : length // 2 + 1, :] if onesided else spectrum


def _real_inverse(half: GraphTensor, length: int) -> GraphTensor:
    """The bins that are left out mirror the others, so those count twice in the real part."""
    if half.shape[-2:] != (length // 2 + 1, 2):
        raise NotTraceable(f"a real signal of {length} samples has {length // 2 + 1} complex bins")
    has_mirror = np.arange(half.shape[-2]) * 2 % length != 0
    doubled = half * constant(1 + has_mirror[:, None], half.dtype)
    return _transform(_resized(doubled, length), inverse=True, onesided=False)[..., :1]
