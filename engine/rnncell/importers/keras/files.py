"""Opens `.keras` archives and HDF5 files."""

import io
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import h5py
import ml_dtypes

from rnncell.errors import ModelFileError
from rnncell.importers.keras.config import MODEL_CLASSES, layers_of, name_of, parse
from rnncell.importers.keras.weights import LayerWeights, WeightNames
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Arrays, Fields

_TRAINING_STATE = ("optimizer/", "optimizer\\", "optimizer_weights/", "metrics/", "metrics\\")


@dataclass
class KerasFile:
    model: Fields | None  # None for a file of weights alone
    version: tuple[int, ...]  # of the Keras that wrote it; empty if it does not say
    tensors: Arrays
    weights: LayerWeights
    file_bytes: int

    def all_layers(self) -> Iterator[tuple[str, Fields, LayerWeights]]:
        """Each layer by its path. That of a layer in a nested model is "model/layer"."""
        return _layers_within(self.model, self.weights, "") if self.model else iter(())

    def own_or_shared(self, layer: Fields, weights: LayerWeights) -> LayerWeights:
        """A `.keras` file stores a layer that two nested models share under the first alone."""
        if weights.names or weights.folder is None:
            return weights
        holders = self._holders.get((layer["class_name"], name_of(layer)), [])
        return holders[0] if len(holders) == 1 else weights

    @cached_property
    def _holders(self) -> dict[tuple[str, str], list[LayerWeights]]:
        holders = defaultdict(list)
        for _, layer, weights in self.all_layers():
            if weights.names:
                holders[layer["class_name"], name_of(layer)].append(weights)
        return holders


def open_file(path: Path) -> KerasFile:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    return _open_archive(path) if is_archive else _open_hdf5(path)


def _open_archive(path: Path) -> KerasFile:
    with zipfile.ZipFile(path) as archive:
        model = parse(_member(archive, "config.json"))
        version = json.loads(_member(archive, "metadata.json"))["keras_version"]
        weights_file = io.BytesIO(_member(archive, "model.weights.h5"))
    file_bytes = path.stat().st_size
    with h5py.File(weights_file) as file:
        tensors = _tensors(file, file_bytes)
        weights = LayerWeights.numbered(tensors, _groups(file))
    return KerasFile(model, _numbers(version), tensors, weights, file_bytes)


def _open_hdf5(path: Path) -> KerasFile:
    file_bytes = path.stat().st_size
    with h5py.File(path) as file:
        root = _groups(file).get("model_weights", file)
        tensors = _tensors(root, file_bytes)
        listing = _listing(root)
        model = parse(file.attrs.get("model_config", "null"))
        version = _numbers(_text(root.attrs.get("keras_version", "")))
    if not listing:
        return KerasFile(None, version, tensors, LayerWeights.numbered(tensors, ()), file_bytes)
    return KerasFile(model, version, tensors, LayerWeights.named(listing), file_bytes)


def _layers_within(
    model: Fields, weights: LayerWeights, folder: str
) -> Iterator[tuple[str, Fields, LayerWeights]]:
    layers = layers_of(model)
    for layer, own_weights in zip(layers, weights.of_layers(layers), strict=True):
        path = folder + name_of(layer)
        yield path, layer, own_weights
        if layer["class_name"] in MODEL_CLASSES:
            yield from _layers_within(layer, own_weights, f"{path}/")


def _numbers(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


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
    if values.dtype == "V2":  # HDF5 has no bfloat16, so Keras stores it as two opaque bytes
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
