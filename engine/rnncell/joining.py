"""Joining large buffers while other threads go on."""

import io
from collections.abc import Sequence

import numpy as np


def joined(pieces: Sequence[bytes | memoryview]) -> bytes:
    """What `b"".join` gives, which holds the GIL throughout unless every piece is `bytes`."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    file = io.BytesIO(
        bytes(sum(array.size for array in arrays))
    )  # the way to fill `bytes` in place
    np.concatenate(arrays, out=np.frombuffer(file.getbuffer(), np.uint8))
    return file.getvalue()
