"""The two forms in which PyTorch holds a batch of sequences, and the way to the engine's."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rnncell.model.number_types import Floats


class DenseBatch:
    """Sequences of one length, as (T, N, width). That is the engine's form already."""

    def __init__(self, steps: int, size: int) -> None:
        self.steps = steps
        self.size = size
        self.frames = steps * size  # that are no padding
        self.lengths: NDArray[np.int64] | None = None
        self.batch_sizes: Tensor | None = None

    def padded(self, values: Floats) -> Floats:
        return values

    def unpadded(self, values: Floats) -> Floats:
        return values


class PackedBatch(DenseBatch):
    """The data of a `PackedSequence`, as (frames, width): step by step, the longest rows first."""

    def __init__(self, batch_sizes: Tensor) -> None:
        sizes = batch_sizes.numpy()
        super().__init__(len(sizes), int(sizes[0]))
        is_real = np.arange(self.size) < sizes[:, None]
        self._places = np.flatnonzero(is_real)
        self.frames = len(self._places)
        self.lengths = is_real.sum(axis=0)
        self.batch_sizes = batch_sizes

    def padded(self, values: Floats) -> Floats:
        """The padding is not cleared, since the engine never reads it."""
        result = np.empty((self.steps * self.size, values.shape[-1]), np.float32)
        result[self._places] = values
        return result.reshape(self.steps, self.size, -1)

    def unpadded(self, values: Floats) -> Floats:
        return values.reshape(self.steps * self.size, -1).take(self._places, axis=0)
