"""Keras files: `.keras` archives, and HDF5 files with or without an architecture.

`files` opens one, and `weights` tells which tensors are whose. `conversion` turns the model into
ONNX, and `cells` finds in that ONNX the models and the layers that a cell can run.
"""

from pathlib import Path

import onnx

from rnncell.importers.keras.cells import source_of
from rnncell.importers.keras.conversion.model import whole_model
from rnncell.importers.keras.files import open_file
from rnncell.importers.source import Source

__all__ = ["read", "to_onnx"]


def read(path: Path) -> Source:
    return source_of(open_file(path))


def to_onnx(path: Path) -> onnx.ModelProto:
    """The whole model, under its own names. A ModelFileError names what cannot be converted."""
    return whole_model(open_file(path))
