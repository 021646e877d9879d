"""Each stream's part of a batch's input as bytes, which are digested and logged."""

from collections.abc import Iterable

import numpy as np

from rnnserve.wire.tensors import Array


def chunks_in(array: Array, lengths: list[int]) -> Iterable[bytes]:
    """Without their padding. `array` is (steps, streams, ...)."""
    streams = len(lengths)
    if streams == 1:
        return [array[: lengths[0]].tobytes()]
    if len(array) == 1 and array.size and 0 not in lengths:  # the usual case, in one call
        chunks: list[bytes] = array.ravel().view((np.void, array.nbytes // streams)).tolist()
        return chunks
    return (array[:length, row].tobytes() for row, length in enumerate(lengths))
