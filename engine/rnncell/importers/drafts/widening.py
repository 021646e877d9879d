"""A cell's layers have one width. A narrower layer gets idle units, with no weight in or out."""

from dataclasses import replace

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Draft, Fields
from rnncell.model.layers import POOLS

# Layers that keep each feature to itself, so that idle ones pass through them harmlessly.
_FEATUREWISE = (*POOLS, "relu", "leaky_relu", "elu", "sigmoid", "tanh")


def widened(
    parts: list[tuple[str, Draft]], after: list[Fields], budget: SizeBudget
) -> tuple[list[tuple[str, Draft]], list[Fields]]:
    """One-layer parts with native arrays, and the layers after them, at the widest part's width."""
    sizes = [part.fields["hidden_size"] for _, part in parts]
    size = max(sizes)
    if min(sizes) == size:
        return parts, after
    wide = []
    size_below = None  # the bottom layer's input is not widened
    for name, part in parts:
        wide.append((name, _widened_part(part, size_below, size, budget)))
        size_below = part.fields["hidden_size"]
    if sizes[-1] == size:
        return wide, after
    mixing = next((layer for layer in after if layer["type"] not in _FEATUREWISE), None)
    if not mixing or mixing["type"] != "dense":
        raise ModelFileError(
            f"the recurrent layers differ in hidden_size ({', '.join(map(str, sizes))}), which "
            "works only if the top one is the widest or feeds a dense layer"
        )
    weight = _padded(mixing["weight"], -1, sizes[-1], size, budget)
    dense = mixing | {"weight": weight, "input_size": weight.shape[1]}
    return wide, [dense if layer is mixing else layer for layer in after]


def _widened_part(part: Draft, size_below: int | None, size: int, budget: SizeBudget) -> Draft:
    own_size = part.fields["hidden_size"]
    input_sizes = {"w": size_below, "r": own_size}
    arrays = {}
    for name, array in part.arrays.items():
        arrays[name] = _padded(array, -1, own_size, size, budget)
        input_size = input_sizes.get(name.removesuffix("_reverse"))
        if input_size:
            arrays[name] = _padded(arrays[name], 0, input_size, size, budget)
    return replace(part, fields=part.fields | {"hidden_size": size}, arrays=arrays)


def _padded(array: Array, axis: int, run: int, size: int, budget: SizeBudget) -> Array:
    """Each run along an axis, be it a gate or a direction, filled up to `size` with zeros."""
    budget.spend(tensor_bytes([array.size // run, size]), "its layers filled up to one width")
    moved = array.swapaxes(axis, -1)
    other_axes = moved.shape[:-1]
    runs = moved.reshape(*other_axes, -1, run)
    padded = np.pad(runs, [(0, 0)] * (runs.ndim - 1) + [(0, size - run)])
    return padded.reshape(*other_axes, -1).swapaxes(axis, -1)
