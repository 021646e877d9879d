"""Resize at known scales or sizes, to the nearest element or by linear interpolation."""

from collections.abc import Callable

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, Ints, one_of, operator
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, constant, positions

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@operator("Resize")
def resize(
    x: GraphTensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    call: Call,
) -> GraphTensor:
    if call.opset < 11:  # its inputs were x and scales
        return upsample(x, roi, mode=mode)
    del cubic_coeff_a, extrapolation_value  # they and `roi` are for modes that are refused
    one_of("mode", mode, "nearest", "linear")
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, *_COORDINATES)
    one_of("nearest_mode", nearest_mode, *_ROUNDINGS)
    one_of("antialias", antialias, 0)
    one_of("exclude_outside", exclude_outside, 0)
    one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")

    # In float32, as ONNX Runtime has them: a rounding error can pick another element.
    axes = axes or range(x.ndim)
    old_sizes = np.array([x.shape[axis] for axis in axes], np.float32)
    if sizes:
        scales = np.array(sizes, np.float32) / old_sizes
    elif scales is not None and scales.size:
        sizes = [int(size) for size in scales * old_sizes]
    else:
        raise NotTraceable("it has neither scales nor sizes")

    for axis, scale, size in zip(axes, scales, sizes, strict=True):
        if scale == 1:
            continue
        places = _places(coordinate_transformation_mode, x.shape[axis], size, scale)
        if mode == "linear":
            x = _interpolated(x, axis, places)
        else:
            x = x.take(
                _ROUNDINGS[nearest_mode](places).clip(0, x.shape[axis] - 1).astype(int), axis
            )
    return x


@operator("Upsample")
def upsample(x: GraphTensor, scales: Array | None, *, mode: str = "nearest") -> GraphTensor:
    one_of("mode", mode, "nearest", "linear")
    for axis, scale in zip(range(x.ndim), np.asarray(scales, np.float32), strict=True):
        if not scale >= 1:
            raise NotTraceable("before opset 11, only scales of 1 or more are compiled")
        size = x.shape[axis]
        places = _places("asymmetric", size, int(scale * np.float32(size)), scale)
        x = _interpolated(x, axis, places) if mode == "linear" else x.take(places.astype(int), axis)
    return x


def _places(mode: str, old_size: int, new_size: int, scale: np.float32) -> Array:
    """Where each new element lies among the old ones."""
    new = positions(new_size).known().astype(np.float32)
    if mode == "asymmetric":
        return new / scale
    if new_size == 1 and mode != "half_pixel":
        return new
    if mode == "align_corners":
        return new * np.float32(old_size - 1) / np.float32(new_size - 1)
    return (new + 0.5) / scale - 0.5


def _interpolated(x: GraphTensor, axis: int, places: Array) -> GraphTensor:
    last = x.shape[axis] - 1
    places = places.clip(0, last)
    left = places.astype(int)
    if (places == left).all():
        return x.take(left, axis)
    if x.is_integer:
        raise NotTraceable(f"it is not compiled for {x.dtype}")
    x = x.moveaxis(axis, -1)
    share = constant(places - left, x.dtype)
    mixed = x.take(left, -1) * (1 - share) + x.take(np.minimum(left + 1, last), -1) * share
    return mixed.moveaxis(-1, axis)
