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
from rnncell.exchange import Quantization, Quantized
from rnncell.layout import Layout

__all__ = [
    "BlockingWarning",
    "Descriptor",
    "DescriptorError",
    "Error",
    "Layout",
    "ModelFileError",
    "Quantization",
    "Quantized",
    "StateError",
    "TensorError",
    "UnsupportedError",
]
