"""safetensors and npz: named tensors with no architecture, unless the file is a saved cell."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from rnncell.importers.drafts.recurrent import find_parts
from rnncell.importers.source import Draft, Source
from rnncell.model.tensors import layer_shapes
from rnncell.model.weights import saved


def read_safetensors(path: Path) -> Source:
    if saved.is_saved_cell(path):
        return _read_saved_cell(path)
    tensors = safetensors.numpy.load_file(path)
    return Source("safetensors", tensors, find_parts(tensors))


def read_npz(path: Path) -> Source:
    with np.load(path, allow_pickle=False) as archive:
        tensors = dict(archive)
    return Source("npz", tensors, find_parts(tensors))


def _read_saved_cell(path: Path) -> Source:
    descriptor, tensors = saved.parse(path.read_bytes())
    tensors, layer_names = tensors or {}, layer_shapes(descriptor)
    of_layers = {name: array for name, array in tensors.items() if name in layer_names}
    recurrent = {name: array for name, array in tensors.items() if name not in of_layers}
    draft = Draft(descriptor.model_dump(), recurrent, of_layers, recorded=True)
    return Source("saved cell", tensors, {}, lambda: draft)
