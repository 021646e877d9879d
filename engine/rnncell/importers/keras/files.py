"""Where Keras's two file layouts keep each layer's weights."""

import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import h5py
import ml_dtypes

from rnncell.errors import ModelFileError
from rnncell.importers.keras.architecture import Architecture
from rnncell.importers.keras.recurrent import from_weights
from rnncell.importers.source import Arrays, Fields, Source

WeightNames = dict[str, list[str]]  # each layer's tensors, in the order in which it made them


def read_archive(path: Path) -> Source:
    with zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json"))
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        weights = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(weights) as file:
        tensors = _tensors(file)
    by_group, by_layer, seen = _by_group(tensors), {}, Counter[str]()
    for layer in config["config"].get("layers", ()):
        # A layer's group is called after its class, and counted: lstm, lstm_1 ...
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", layer["class_name"]).lower()
        group = f"{stem}_{seen[stem]}" if seen[stem] else stem
        seen[stem] += 1
        by_layer[layer["config"]["name"]] = by_group.get(group, [])
    if not by_layer:  # a subclass of Model, whose architecture is code
        return _source(tensors, by_group)
    return _source(tensors, by_layer, config, version)


def read_hdf5(path: Path) -> Source:
    with h5py.File(path) as file:
        root = file.get("model_weights", file)
        tensors = _tensors(root)
        if "layer_names" not in root.attrs:
            return _source(tensors, _by_group(tensors))
        by_layer = {
            layer: [f"{layer}/{_text(name)}" for name in root[layer].attrs["weight_names"]]
            for layer in map(_text, root.attrs["layer_names"])
        }
        config = json.loads(file.attrs.get("model_config", "null"))
        return _source(tensors, by_layer, config, _text(root.attrs.get("keras_version", "")))


def _source(
    tensors: Arrays, weights: WeightNames, config: Fields | None = None, version: str = ""
) -> Source:
    if config:
        model = Architecture(config, version, weights, tensors)
        return Source("Keras", tensors, model.parts, model.draft, dense_is_transposed=True)
    parts = {
        layer: partial(from_weights, names, tensors)
        for layer, names in weights.items()
        if any("recurrent_kernel" in name or "/cell/" in name for name in names)
    }
    return Source("Keras weights", tensors, parts, dense_is_transposed=True)


def _tensors(group: h5py.Group) -> Arrays:
    tensors: Arrays = {}

    def collect(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith(("optimizer/", "metrics/")):
            if item.external or item.is_virtual:
                raise ModelFileError(f"{name!r} keeps its values in another file")
            is_bfloat16 = item.attrs.get("dtype") == "bfloat16"  # for which HDF5 has no type
            tensors[name] = item[...].view(ml_dtypes.bfloat16) if is_bfloat16 else item[...]

    group.visititems(collect)
    return tensors


def _by_group(tensors: Arrays) -> WeightNames:
    """The newer layout: layers/GROUP/.../vars/INDEX."""
    groups: WeightNames = defaultdict(list)
    for name in sorted(tensors, key=lambda name: "backward_layer" in name):
        groups[name.removeprefix("layers/").partition("/")[0]].append(name)
    return groups


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
