"""Recurrent cells (RNN, LSTM, GRU) on compiled, blocked kernels."""

from rnncell.descriptor import Descriptor
from rnncell.errors import (
    BlockingWarning,
    DescriptorError,
    Error,
    ModelFileError,
    StateError,
    TensorError,
    UnsupportedError,
)

__all__ = [
    "BlockingWarning",
    "Descriptor",
    "DescriptorError",
    "Error",
    "ModelFileError",
    "StateError",
    "TensorError",
    "UnsupportedError",
]
