"""Recurrent cells (RNN, LSTM, GRU) on compiled, blocked kernels."""

from rnncell.binding import Binding
from rnncell.cell import Cell, is_compiled, load_cached, precompile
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
from rnncell.loading import Report, inspect, load
from rnncell.planning.memory import Region
from rnncell.results import Gradients, Result
from rnncell.threads import available_cpus, get_num_threads, set_num_threads

__all__ = [
    "Binding",
    "BlockingWarning",
    "Cell",
    "Descriptor",
    "DescriptorError",
    "Error",
    "Gradients",
    "Layout",
    "ModelFileError",
    "Quantization",
    "Quantized",
    "Region",
    "Report",
    "Result",
    "StateError",
    "TensorError",
    "UnsupportedError",
    "available_cpus",
    "get_num_threads",
    "inspect",
    "is_compiled",
    "load",
    "load_cached",
    "precompile",
    "set_num_threads",
]
