"""safetensors and npz: named tensors with no architecture, unless the file is a saved cell."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np
import safetensors.numpy

from rnncell.importers.drafts.modules import find_parts
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import LAYER_LISTS, Draft, Fields, Source
from rnncell.model.tensors import layer_shapes
from rnncell.model.weights import saved

_TENSOR_FIELDS = ("weight", "bias", "scale", "shift")  # where a layer may name a tensor


def read_safetensors(path: Path) -> Source:
    if saved.is_saved_cell(path):
        return _read_saved_cell(path)
    tensors = safetensors.numpy.load_file(path)
    return Source("safetensors", tensors, find_parts(tensors))


def read_npz(path: Path) -> Source:
    budget = SizeBudget(path.stat().st_size)
    with zipfile.ZipFile(path) as members:
        for name in members.namelist():
            with members.open(name) as member:
                budget.spend(_declared_bytes(member), f"{name!r:.200}")
    with np.load(path, allow_pickle=False) as archive:
        tensors = dict(archive)
    return Source("npz", tensors, find_parts(tensors))


def _declared_bytes(npy: IO[bytes]) -> int:
    if np.lib.format.read_magic(npy) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(npy)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(npy)
    return tensor_bytes(shape, dtype.itemsize)


def _read_saved_cell(path: Path) -> Source:
    descriptor, tensors = saved.parse(path.read_bytes())
    tensors = tensors or {}
    fields = descriptor.model_dump()
    layer_names = layer_shapes(descriptor)
    draft = Draft(
        fields,
        {name: array for name, array in tensors.items() if name not in layer_names},
        {name: array for name, array in tensors.items() if name in layer_names},
        recorded=True,
        layer_sources={side: _tensor_names(fields[side]) for side in LAYER_LISTS},
    )
    return Source("saved cell", tensors, {}, lambda: draft)


def _tensor_names(layers: list[Fields]) -> set[str]:
    values = [layer.get(field) for layer in layers for field in _TENSOR_FIELDS]
    return {value for value in values if isinstance(value, str)}
