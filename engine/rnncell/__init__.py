"""Recurrent cells (RNN, LSTM, GRU) on compiled, blocked kernels."""

import importlib
from typing import TYPE_CHECKING

from rnncell.cancellation import Cancellation
from rnncell.cell import Cell
from rnncell.cpu.runtime.threads import available_cpus, get_num_threads, set_num_threads
from rnncell.devices import is_compiled, load_cached, precompile
from rnncell.errors import (
    BlockingWarning,
    BusyError,
    CancelledError,
    DescriptorError,
    Error,
    FrameError,
    LimitError,
    ModelFileError,
    StateError,
    TensorError,
    UnknownTensorError,
    UnsupportedError,
)
from rnncell.generation.generator import Generated, Generator
from rnncell.generation.options import GenerationOptions
from rnncell.graph import Graph
from rnncell.graphs.description import GraphDescription
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import GraphLimits
from rnncell.graphs.saved import is_saved_graph
from rnncell.loading import (
    Report,
    Upload,
    from_torch,
    inspect,
    join,
    load,
    read,
    read_joined,
    read_upload,
    suggested_descriptor,
)
from rnncell.model.audio.descriptor import Audio
from rnncell.model.audio.samples import as_samples
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import Layout
from rnncell.model.number_types import Quantization, Quantized, as_float32, as_indices, narrow
from rnncell.model.signature import Cost, Model, Signature, StreamSignature, TensorSpec
from rnncell.model.tensors import step_tensors, weight_shapes
from rnncell.model.weights.files import write_atomically
from rnncell.model.weights.native import Weights
from rnncell.model.weights.saved import dump as dump_saved
from rnncell.model.weights.saved import is_saved_cell
from rnncell.model.weights.saved import parse as parse_saved
from rnncell.results import Gradients, Result
from rnncell.stream import LocalStream

if TYPE_CHECKING:
    from rnncell import torch as torch
    from rnncell.cpu.binding import Binding
    from rnncell.cpu.planning.memory import Region
else:
    # Their modules import numba, which reading a model does not need.
    _IMPORTED_ON_USE = {"Binding": "rnncell.cpu.binding", "Region": "rnncell.cpu.planning.memory"}

    def __getattr__(name: str) -> object:
        if name == "torch":  # it imports PyTorch
            return importlib.import_module("rnncell.torch")
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'rnncell' has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)


__all__ = [
    "Audio",
    "Binding",
    "BlockingWarning",
    "BusyError",
    "Cancellation",
    "CancelledError",
    "Cell",
    "Cost",
    "Descriptor",
    "DescriptorError",
    "Error",
    "FrameError",
    "Generated",
    "GenerationOptions",
    "Generator",
    "Gradients",
    "Graph",
    "GraphDescription",
    "GraphDescriptor",
    "GraphLimits",
    "Layout",
    "LimitError",
    "LocalStream",
    "Model",
    "ModelFileError",
    "Quantization",
    "Quantized",
    "Region",
    "Report",
    "Result",
    "Signature",
    "StateError",
    "StreamSignature",
    "TensorError",
    "TensorSpec",
    "UnknownTensorError",
    "UnsupportedError",
    "Upload",
    "Weights",
    "as_float32",
    "as_indices",
    "as_samples",
    "available_cpus",
    "dump_saved",
    "from_torch",
    "get_num_threads",
    "inspect",
    "is_compiled",
    "is_saved_cell",
    "is_saved_graph",
    "join",
    "load",
    "load_cached",
    "narrow",
    "parse_saved",
    "precompile",
    "read",
    "read_joined",
    "read_upload",
    "set_num_threads",
    "step_tensors",
    "suggested_descriptor",
    "weight_shapes",
    "write_atomically",
]
