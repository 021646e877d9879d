"""Opens `.keras` archives and HDF5 files."""

import io
import json
import zipfile
from functools import partial
from pathlib import Path

import h5py
import ml_dtypes

from rnncell.errors import ModelFileError
from rnncell.importers.keras import weights
from rnncell.importers.keras.architecture import Architecture
from rnncell.importers.keras.config import layers_of
from rnncell.importers.keras.recurrent import from_weights
from rnncell.importers.keras.weights import WeightNames
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Arrays, Source

_TRAINING_STATE = ("optimizer/", "optimizer\\", "optimizer_weights/", "metrics/", "metrics\\")


def read_archive(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        config = json.loads(_member(archive, "config.json"))
        version = json.loads(_member(archive, "metadata.json"))["keras_version"]
        weights_file = io.BytesIO(_member(archive, "model.weights.h5"))
    file_bytes = path.stat().st_size
    with h5py.File(weights_file) as file:
        tensors = _tensors(file, file_bytes)
        groups = list(_groups(file))
    if not layers_of(config):
        return _weights_only(tensors, weights.numbered_recurrent_layers(tensors))
    by_layer = weights.numbered_weights(config, tensors, groups)
    return _whole_model(tensors, Architecture(config, version, by_layer, tensors, file_bytes))


def read_hdf5(path: Path) -> Source:
    file_bytes = path.stat().st_size
    with h5py.File(path) as file:
        root = _groups(file).get("model_weights", file)
        tensors = _tensors(root, file_bytes)
        listing = _listing(root)
        config = json.loads(file.attrs.get("model_config", "null"))
        version = _text(root.attrs.get("keras_version", ""))
    if not listing:
        return _weights_only(tensors, weights.numbered_recurrent_layers(tensors))
    if not config:
        return _weights_only(tensors, weights.named_recurrent_layers(listing))
    by_layer = weights.named_weights(config, listing)
    return _whole_model(tensors, Architecture(config, version, by_layer, tensors, file_bytes))


def _whole_model(tensors: Arrays, model: Architecture) -> Source:
    headless = partial(model.draft, headless=True)
    return Source("Keras", tensors, model.parts, model.draft, headless, dense_is_transposed=True)


def _weights_only(tensors: Arrays, layers: WeightNames) -> Source:
    parts = {layer: partial(from_weights, names, tensors) for layer, names in layers.items()}
    return Source("Keras weights", tensors, parts, dense_is_transposed=True)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)  # no more than it declares


def _contents(root: h5py.Group) -> dict[str, h5py.HLObject]:
    """All that is below `root`. Unlike indexing, this follows no link into another file."""
    contents: dict[str, h5py.HLObject] = {}
    root.visititems(contents.__setitem__)
    return contents


def _groups(root: h5py.Group) -> dict[str, h5py.Group]:
    return {name: item for name, item in _contents(root).items() if isinstance(item, h5py.Group)}


def _tensors(root: h5py.Group, file_bytes: int) -> Arrays:
    datasets = {
        name: item
        for name, item in _contents(root).items()
        if isinstance(item, h5py.Dataset) and not name.startswith(_TRAINING_STATE)
    }
    budget = SizeBudget(file_bytes)
    for name, dataset in datasets.items():
        if dataset.external or dataset.is_virtual:
            raise ModelFileError(f"{name!r} keeps its values in another file")
        # HDF5 unpacks whole chunks, and a chunk can be larger than its dataset.
        shapes = (dataset.shape, dataset.chunks or ())
        size = max(tensor_bytes(shape, dataset.dtype.itemsize) for shape in shapes)
        budget.spend(size, f"{name!r:.200}")
    return {name: _values(dataset) for name, dataset in datasets.items()}


def _values(dataset: h5py.Dataset) -> Array:
    values: Array = dataset[...]
    if dataset.attrs.get("dtype") == "bfloat16":  # for which HDF5 has no type
        values = values.view(ml_dtypes.bfloat16)
    return values


def _listing(root: h5py.Group) -> WeightNames:
    """Each layer's tensors as a file of the named layout lists them; empty for the other."""
    groups = _groups(root)
    return {
        layer: [f"{layer}/{name}" for name in _names(groups[layer], "weight_names")]
        for layer in _names(root, "layer_names")
    }


def _names(group: h5py.Group, attribute: str) -> list[str]:
    """Keras cuts a list that is too long for one attribute into numbered pieces."""
    names = list(group.attrs.get(attribute, ()))
    piece = 0
    while f"{attribute}{piece}" in group.attrs:
        names.extend(group.attrs[f"{attribute}{piece}"])
        piece += 1
    return [_text(name) for name in names]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
