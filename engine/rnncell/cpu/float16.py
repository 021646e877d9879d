"""Converts callers' arrays between float16 and float32, some twenty times as fast as numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.kernels import halves

_WORTH_A_CALL = 2048  # values


def convert_float16(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A C-contiguous copy of a float16 array in float32, or the other way round."""
    # The kernel is compiled with those of any cell, so a conversion never waits for the compiler.
    if array.size < _WORTH_A_CALL or not halves.convert.is_compiled:
        return array.astype(dtype, order="C")
    result = np.empty(array.shape, dtype)
    source = array.ravel()
    target = result.ravel()
    widens = dtype == np.float32
    vectors = array.size // LANES
    halves.convert.run((source, target) if widens else (target, source), vectors, widens)
    target[vectors * LANES :] = source[vectors * LANES :]
    return result
