"""Convolution and pooling, over one to three axes."""

from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor
from rnncell.importers.keras.conversion.call import Converter, LayerCall
from rnncell.importers.keras.conversion.layers.activations import activated
from rnncell.importers.source import Array, Fields


def channel_axis(call: LayerCall) -> int:
    data_format = call.choice("data_format", "channels_last", "channels_first")
    return -1 if data_format == "channels_last" else 1


def for_each_axis(value: Any, x: KerasTensor) -> list[int]:
    """A setting such as `strides`, which may be one number for all spatial axes."""
    return [value] * (x.rank - 2) if isinstance(value, int) else list(value)


def _window(call: LayerCall, x: KerasTensor, size_setting: str) -> Fields:
    """ONNX's attributes for a window that slides over `x`, which has its channels first."""
    sizes = for_each_axis(call.setting(size_setting), x)
    strides = for_each_axis(call.setting("strides"), x)
    window: Fields = {"kernel_shape": sizes, "strides": strides}
    if size_setting == "kernel_size":
        window["dilations"] = for_each_axis(call.setting("dilation_rate"), x)
    return window


def _spans(window: Fields) -> Array:
    spans: Array = (np.array(window["kernel_shape"]) - 1) * window.get("dilations", 1) + 1
    return spans


def padded_window(call: LayerCall, x: KerasTensor, size_setting: str) -> Fields:
    window = _window(call, x, size_setting)
    spans = _spans(window).tolist()
    padding = call.choice("padding", "valid", "same", "causal")
    if padding == "valid":
        return window
    if padding == "causal":
        return window | {"pads": [spans[0] - 1, 0]}
    totals = []
    for axis, (span, stride) in enumerate(zip(spans, window["strides"], strict=True), 2):
        size = x.size(axis)
        if size is None and stride > 1 and span > 1:  # then it depends on the size
            if span < stride:
                raise ModelFileError(
                    "with padding 'same' and strides longer than its window, it needs an input "
                    "of a fixed size"
                )
            return window | {"auto_pad": "SAME_UPPER"}
        totals.append(max(span - ((size or 0) % stride or stride), 0))
    before = [total // 2 for total in totals]
    after = [total - total // 2 for total in totals]
    return window | {"pads": before + after}


def channels_first(kernel: Array) -> Array:
    """(..., a, b) as (b, a, ...)."""
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _bias(call: LayerCall, channels: int) -> Array | None:
    return call.weight(channels) if call.setting("use_bias") else None


def _convolution(call: LayerCall, x: KerasTensor) -> KerasTensor:
    axis = channel_axis(call)
    x = x.cast(FLOAT).move_axis(axis, 1)
    window = padded_window(call, x, "kernel_size")
    filters = call.setting("filters")
    groups = call.setting("groups", 1)
    kernel = call.weight(*window["kernel_shape"], (x.size(1) or 0) // groups, filters)
    y = x.apply("Conv", channels_first(kernel), _bias(call, filters), group=groups, **window)
    return activated(call, y.move_axis(1, axis))


def _depthwise_convolution(call: LayerCall, x: KerasTensor) -> KerasTensor:
    """A separable one then mixes the channels, with a kernel of size 1."""
    call.choice("groups", 1)
    axis = channel_axis(call)
    x = x.cast(FLOAT).move_axis(axis, 1)
    window = padded_window(call, x, "kernel_size")
    sizes = window["kernel_shape"]
    kernel = call.weight(*sizes, x.size(1), call.setting("depth_multiplier"))
    kernel = channels_first(kernel.reshape(*sizes, 1, -1))
    if call.class_name.startswith("Separable"):
        filters = call.setting("filters")
        pointwise = channels_first(call.weight(*[1] * len(sizes), len(kernel), filters))
        y = x.apply("Conv", kernel, group=x.size(1), **window)
        y = y.apply("Conv", pointwise, _bias(call, filters))
    else:
        y = x.apply("Conv", kernel, _bias(call, len(kernel)), group=x.size(1), **window)
    return activated(call, y.move_axis(1, axis))


def _transposed_convolution(call: LayerCall, x: KerasTensor) -> KerasTensor:
    call.choice("groups", 1)
    call.choice("output_padding", None)
    axis = channel_axis(call)
    x = x.cast(FLOAT).move_axis(axis, 1)
    window = _window(call, x, "kernel_size")
    overlaps = _spans(window) - window["strides"]
    window["output_padding"] = np.maximum(-overlaps, 0).tolist()
    if call.choice("padding", "valid", "same") == "same":  # which gives size * stride
        cut = np.maximum(overlaps, 0)
        window["pads"] = np.concatenate([cut // 2, cut - cut // 2]).tolist()
    filters = call.setting("filters")
    kernel = call.weight(*window["kernel_shape"], filters, x.size(1))
    y = x.apply("ConvTranspose", channels_first(kernel), _bias(call, filters), **window)
    return activated(call, y.move_axis(1, axis))


def _pooling(call: LayerCall, x: KerasTensor) -> KerasTensor:
    axis = channel_axis(call)
    x = x.cast(FLOAT).move_axis(axis, 1)
    op = "MaxPool" if call.class_name.startswith("Max") else "AveragePool"
    return x.apply(op, **padded_window(call, x, "pool_size")).move_axis(1, axis)


def _global_pooling(call: LayerCall, x: KerasTensor) -> KerasTensor:
    channels = x.axis(channel_axis(call))
    axes = [axis for axis in range(1, x.rank) if axis != channels]
    op = "Max" if "Max" in call.class_name else "Mean"
    return x.cast(FLOAT).reduce(op, axes, call.setting("keepdims", False))


def _mean_over_steps(
    call: LayerCall, x: KerasTensor, mask: KerasTensor | None = None
) -> KerasTensor:
    """Of the poolings, this one alone obeys a mask."""
    mask = call.steps_to_skip(call.mask_of(x, mask))
    if mask is None:
        return _global_pooling(call, x)
    channels = channel_axis(call)
    steps = [2 if channels == 1 else 1]
    keepdims = call.setting("keepdims", False)
    is_real = mask.unsqueeze(channels)
    total = is_real.where(x, 0.0).reduce("Sum", steps, keepdims)
    return total / is_real.cast(FLOAT).reduce("Sum", steps, keepdims)


_CONVERTERS_OF_ANY_RANK: dict[str, Converter] = {
    "Conv{}D": _convolution,
    "DepthwiseConv{}D": _depthwise_convolution,
    "SeparableConv{}D": _depthwise_convolution,
    "Conv{}DTranspose": _transposed_convolution,
    "MaxPooling{}D": _pooling,
    "AveragePooling{}D": _pooling,
    "GlobalMaxPooling{}D": _global_pooling,
    "GlobalAveragePooling{}D": _global_pooling,
}
CONVERTERS: dict[str, Converter] = {
    name.format(rank): converter
    for name, converter in _CONVERTERS_OF_ANY_RANK.items()
    for rank in (1, 2, 3)
} | {"GlobalAveragePooling1D": _mean_over_steps}
