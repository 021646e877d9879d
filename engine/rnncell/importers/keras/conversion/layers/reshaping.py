"""Layers that move, repeat, pad or drop elements, and change none."""

import numpy as np

from rnncell.importers.keras.conversion.builder import END, KerasTensor
from rnncell.importers.keras.conversion.call import Converter, LayerCall
from rnncell.importers.keras.conversion.layers.convolution import channel_axis, for_each_axis


def _reshape(call: LayerCall, x: KerasTensor) -> KerasTensor:
    return x.reshape(0, *call.setting("target_shape"))


def _flatten(call: LayerCall, x: KerasTensor) -> KerasTensor:
    if channel_axis(call) == 1 and x.rank > 2:
        x = x.move_axis(1, -1)
    return x.reshape(0, -1)


def _permute(call: LayerCall, x: KerasTensor) -> KerasTensor:
    return x.transpose(0, *call.setting("dims")).masked(None)


def _repeat_vector(call: LayerCall, x: KerasTensor) -> KerasTensor:
    batch, features = x.shape
    count = call.setting("n")
    return x.unsqueeze(1).apply("Tile", [1, count, 1]).shaped((batch, count, features))


def _spatial_axes(call: LayerCall, x: KerasTensor) -> list[int]:
    first = 2 if channel_axis(call) == 1 else 1
    return list(range(first, first + x.rank - 2))


def _both_ends(call: LayerCall, setting: str) -> tuple[list[int], list[int]]:
    """The amounts before and after each spatial axis."""
    before, after = np.reshape(call.setting(setting), (-1, 2)).T.tolist()
    return before, after


def _zero_padding(call: LayerCall, x: KerasTensor) -> KerasTensor:
    pads = np.zeros((2, x.rank), int)
    pads[:, _spatial_axes(call, x)] = _both_ends(call, "padding")
    return x.apply("Pad", pads.ravel())


def _cropping(call: LayerCall, x: KerasTensor) -> KerasTensor:
    before, after = _both_ends(call, "cropping")
    ends = [-amount if amount else END for amount in after]
    return x.apply("Slice", before, ends, _spatial_axes(call, x))


def _up_sampling(call: LayerCall, x: KerasTensor) -> KerasTensor:
    call.choice("interpolation", "nearest")
    factors = for_each_axis(call.setting("size"), x)
    for axis, factor in zip(_spatial_axes(call, x), factors, strict=True):
        repeats = [1] * (x.rank + 1)
        repeats[axis + 1] = factor
        # With the axis last, Reshape can keep all the others as they are.
        copies = x.unsqueeze(axis + 1).apply("Tile", repeats)
        copies = copies.shaped((*x.shape[: axis + 1], factor, *x.shape[axis + 1 :]))
        copies = copies.move_axis(axis, -1).move_axis(axis, -1)
        x = copies.reshape(*[0] * (x.rank - 1), -1).move_axis(-1, axis)
    return x


CONVERTERS: dict[str, Converter] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Permute": _permute,
    "RepeatVector": _repeat_vector,
    **{f"ZeroPadding{rank}D": _zero_padding for rank in (1, 2, 3)},
    **{f"Cropping{rank}D": _cropping for rank in (1, 2, 3)},
    **{f"UpSampling{rank}D": _up_sampling for rank in (1, 2, 3)},
}
