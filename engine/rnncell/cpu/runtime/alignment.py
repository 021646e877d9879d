"""Sizes and memory, rounded to whole vectors and cache lines."""

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.targets import CACHE_LINE

Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def vectors_of(width: int) -> int:
    """The vectors that hold this many floats."""
    return ceil_div(width, LANES)


def padded(width: int) -> int:
    """The floats in those vectors."""
    return round_up(width, LANES)


def aligned(buffer: Bytes, boundary: int = CACHE_LINE) -> Bytes:
    """The buffer from its first boundary on."""
    return buffer[-buffer.ctypes.data % boundary :]


def allocate(nbytes: int, boundary: int = CACHE_LINE) -> Bytes:
    """Memory that starts on a boundary, and is not cleared."""
    return aligned(np.empty(nbytes + boundary, np.uint8), boundary)[:nbytes]


def allocate_for_weights(nbytes: int) -> Bytes:
    """In huge pages if it fills one: numpy asks Linux for them in arrays of twice their size.

    Small pages fall unevenly on the sets of L2, so weights that would just fit it do not.
    """
    return allocate(nbytes, _HUGE_PAGE if nbytes >= _HUGE_PAGE else CACHE_LINE)
