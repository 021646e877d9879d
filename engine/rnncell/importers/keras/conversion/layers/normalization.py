"""The normalizations, and Rescaling."""

from collections.abc import Sequence

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor
from rnncell.importers.keras.conversion.call import Converter, LayerCall
from rnncell.importers.source import Array

KERAS_EPSILON = 1e-7  # keras.config.epsilon()


def unit_length(x: KerasTensor, axes: Sequence[int], epsilon: float) -> KerasTensor:
    return x / x.reduce("L2", axes).apply("Max", epsilon)


def _weight_along(call: LayerCall, x: KerasTensor, axes: list[int]) -> Array:
    """The next weight, which has one value for each place along these axes."""
    return _spread(call.weight(*map(x.size, axes)), x, axes)


def _spread(values: Array, x: KerasTensor, axes: list[int]) -> Array:
    """With the axes of size 1 that make it broadcast against `x`."""
    first = min(axes, default=x.rank)
    others = [axis - first for axis in range(first, x.rank) if axis not in axes]
    return np.expand_dims(values, tuple(others))


def _affine_weights(call: LayerCall, x: KerasTensor, axes: list[int]) -> list[Array | None]:
    """Gamma and beta."""
    return [
        _weight_along(call, x, axes) if call.setting(name) else None for name in ("scale", "center")
    ]


def _affine(x: KerasTensor, gamma: Array | None, beta: Array | None) -> KerasTensor:
    scaled = x if gamma is None else x * gamma
    return scaled if beta is None else scaled + beta


def _standardized(x: KerasTensor, axes: Sequence[int], epsilon: float) -> KerasTensor:
    centred = x - x.reduce("Mean", axes)
    return centred / ((centred * centred).reduce("Mean", axes) + epsilon).apply("Sqrt")


def _batch_normalization(
    call: LayerCall, x: KerasTensor, mask: KerasTensor | None = None
) -> KerasTensor:
    call.choice("renorm", False)
    call.ignore("momentum", "fused", "synchronized", "renorm_clipping", "renorm_momentum")
    axes = x.axes(call.setting("axis"))
    gamma, beta = _affine_weights(call, x, axes)
    mean = _weight_along(call, x, axes)
    deviation = np.sqrt(_weight_along(call, x, axes) + call.setting("epsilon"))
    y = (x.cast(FLOAT) - mean) * (1 / deviation.astype(np.float64))
    return _affine(y, gamma, beta).masked(call.mask_of(x, mask))


def _layer_normalization(call: LayerCall, x: KerasTensor) -> KerasTensor:
    call.choice("rms_scaling", False)
    axes = x.axes(call.setting("axis"))
    epsilon = float(call.setting("epsilon"))
    gamma, beta = _affine_weights(call, x, axes)
    if gamma is not None and axes == list(range(axes[0], x.rank)):
        y = x.cast(FLOAT).apply("LayerNormalization", gamma, beta, axis=axes[0], epsilon=epsilon)
    else:
        y = _affine(_standardized(x.cast(FLOAT), axes, epsilon), gamma, beta)
    return y.masked(x.mask)


def _group_normalization(call: LayerCall, x: KerasTensor) -> KerasTensor:
    if x.axes(call.setting("axis")) != [x.rank - 1]:
        raise ModelFileError("only groups along the last axis are supported")
    if x.mask and not call.is_since(versions.KERAS_3):
        raise ModelFileError("a mask is not supported")
    groups = call.setting("groups")
    if groups == -1:
        groups = x.size(-1)
    kept = [0] * (x.rank - 1)
    grouped = x.cast(FLOAT).reshape(*kept, groups, -1)
    axes = [*range(1, x.rank - 1), x.rank]  # all but the batch and the group
    y = _standardized(grouped, axes, float(call.setting("epsilon"))).reshape(*kept, -1)
    return _affine(y, *_affine_weights(call, x, [x.rank - 1])).masked(x.mask)


def _rms_normalization(call: LayerCall, x: KerasTensor) -> KerasTensor:
    axes = x.axes(call.setting("axis"))
    root_mean_square = ((x * x).reduce("Mean", axes) + float(call.setting("epsilon"))).apply("Sqrt")
    return x / root_mean_square * _weight_along(call, x, axes)


def _unit_normalization(call: LayerCall, x: KerasTensor) -> KerasTensor:
    epsilon = 1e-12 if call.is_since(versions.KERAS_3) else 1e-6  # Keras 2 bounds the square
    return unit_length(x.cast(FLOAT), x.axes(call.setting("axis")), epsilon).masked(x.mask)


def _normalization(call: LayerCall, x: KerasTensor) -> KerasTensor:
    axis = call.setting("axis")
    axes = x.axes([] if axis is None else axis)
    stated = [call.setting(name, None) for name in ("mean", "variance")]
    if stated[0] is None:
        mean = _weight_along(call, x, axes)
        variance = _weight_along(call, x, axes)
        call.skip_weight()  # how many rows it has seen
    else:
        mean, variance = (_stated_statistic(values, x, axes) for values in stated)
    deviation = np.maximum(np.sqrt(variance), KERAS_EPSILON).astype(np.float64)
    if call.setting("invert", False):
        y = x.cast(FLOAT) * deviation + mean
    else:
        y = (x.cast(FLOAT) - mean) * (1 / deviation)
    return y.masked(x.mask if x.mask and call.is_since(versions.KERAS_3) else None)


def _stated_statistic(values: object, x: KerasTensor, axes: list[int]) -> Array:
    array = np.array(values, np.float64)
    if array.size == 1:
        return array.reshape(())
    return _spread(array.reshape([x.size(axis) or -1 for axis in axes]), x, axes)


def _rescaling(call: LayerCall, x: KerasTensor) -> KerasTensor:
    scale, offset = (np.array(call.setting(name), np.float64) for name in ("scale", "offset"))
    y = x.cast(FLOAT) * scale + offset
    return y.masked(x.mask if x.mask and call.is_since(versions.KERAS_3) else None)


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "LayerNormalization": _layer_normalization,
    "GroupNormalization": _group_normalization,
    "RMSNormalization": _rms_normalization,
    "UnitNormalization": _unit_normalization,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
}
