"""The discrete Fourier transform, as products with known weights."""

import math

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.slots.building.tensor import SlotTensor

_LARGEST_DIRECT = 32  # a longer transform is split into two shorter ones, if its length factors


def dft(x: SlotTensor, inverse: bool = False) -> SlotTensor:
    """The transform of real (..., n, 1) or complex (..., n, 2) values, as (..., n, 2).

    The inverse divides by n. Slice what you need of the result: the rest is not computed.
    """
    n = x.shape[-2]
    turn = (2j if inverse else -2j) * np.pi / n
    scale = 1 / n if inverse else 1
    factor = max(f for f in range(1, math.isqrt(n) + 1) if n % f == 0)
    if n <= _LARGEST_DIRECT or factor == 1:
        x.builder.check_size((n, n, 4))
        steps = np.arange(n)
        matrix = np.exp(turn * (np.outer(steps, steps) % n)) * scale
        return _times(x[..., None, :, :], matrix).reshape(*x.shape[:-1], 2)

    # Cooley and Tukey's split, with sample j = j1 * other + j2 and bin k = k2 * factor + k1.
    other = n // factor
    x.builder.check_size((n, other, 4))
    j1 = k1 = np.arange(factor)
    j2 = k2 = np.arange(other)
    samples = x.reshape(*x.shape[:-2], factor, other, x.shape[-1]).swapaxes(-3, -2)
    inner = _times(samples, np.exp(turn * other * np.outer(j1, k1)))  # (..., j2, k1, 2)
    # Each k1 has a matrix of its own, which includes the twiddle factors.
    bins = k1[:, None, None] + k2 * factor
    matrices = np.exp(turn * (j2[:, None] * bins % n)) * scale
    outer = _times(inner.swapaxes(-3, -2)[..., None, :, :], matrices)  # (..., k1, 1, k2, 2)
    return outer[..., 0, :, :].swapaxes(-3, -2).reshape(*x.shape[:-1], 2)


def _times(x: SlotTensor, matrix: NDArray[np.inexact]) -> SlotTensor:
    """(..., rows, depth, 1 or 2) @ (..., depth, columns), in real arithmetic."""
    depth, parts = x.shape[-2:]
    columns = matrix.shape[-1]
    for_real = np.stack([matrix.real, matrix.imag], -1)
    for_imaginary = np.stack([-matrix.imag, matrix.real], -1)
    weights = np.stack([for_real, for_imaginary][:parts], -3)
    weights = weights.reshape(*matrix.shape[:-2], depth * parts, columns * 2)
    product = x.builder.matmul(x.reshape(*x.shape[:-2], depth * parts), weights)
    return product.reshape(*product.shape[:-1], columns, 2)
