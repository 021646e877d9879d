"""Activation functions, and the layers that apply one."""

import math
from collections.abc import Callable

from rnncell.errors import ModelFileError
from rnncell.importers.keras.config import is_built_in
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import BOOL, FLOAT, KerasTensor
from rnncell.importers.keras.conversion.call import Converter, LayerCall, tensors_in
from rnncell.importers.keras.weights import LayerWeights
from rnncell.importers.source import Fields

LEAKY_RELU_SLOPE = 0.2  # of the activation function; the layer states its own
_MASKED_SCORE = -1e9  # what Keras puts in place of a score that is masked


def _gelu(x: KerasTensor) -> KerasTensor:
    return x * ((x / math.sqrt(2)).apply("Erf") + 1.0) * 0.5


def _glu(x: KerasTensor) -> KerasTensor:
    value, gate = x.builder.node_with_outputs(2, "Split", x, axis=-1, num_outputs=2)
    return value * gate.apply("Sigmoid")


def _sparse_plus(x: KerasTensor) -> KerasTensor:
    shifted = x.apply("Clip", -1.0, 1.0) + 1.0
    return x.apply("Less", 1.0).where(shifted * shifted * 0.25, x)


def _above(x: KerasTensor, threshold: float) -> KerasTensor:
    return x.apply("Greater", threshold).where(x, 0.0)


FUNCTIONS: dict[str, Callable[[KerasTensor], KerasTensor]] = {
    "linear": lambda x: x,
    "relu": lambda x: x.apply("Relu"),
    "relu6": lambda x: x.apply("Clip", 0.0, 6.0),
    "leaky_relu": lambda x: x.apply("LeakyRelu", alpha=LEAKY_RELU_SLOPE),
    "elu": lambda x: x.apply("Elu", alpha=None),  # which leaves a cell's at its default too
    "celu": lambda x: x.apply("Elu"),
    "selu": lambda x: x.apply("Selu"),
    "gelu": _gelu,
    "glu": _glu,
    "tanh": lambda x: x.apply("Tanh"),
    "sigmoid": lambda x: x.apply("Sigmoid"),
    "log_sigmoid": lambda x: x.apply("Neg").apply("Softplus").apply("Neg"),
    "hard_sigmoid": lambda x: x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
    "hard_sigmoid_of_keras_2": lambda x: x.apply("HardSigmoid", alpha=0.2, beta=0.5),
    "sparse_sigmoid": lambda x: x.apply("HardSigmoid", alpha=0.5, beta=0.5),
    "hard_tanh": lambda x: x.apply("Clip", -1.0, 1.0),
    "silu": lambda x: x * x.apply("Sigmoid"),
    "hard_silu": lambda x: x.apply("HardSwish"),
    "mish": lambda x: x * x.apply("Softplus").apply("Tanh"),
    "softplus": lambda x: x.apply("Softplus"),
    "softsign": lambda x: x.apply("Softsign"),
    "squareplus": lambda x: (x + (x * x + 4.0).apply("Sqrt")) * 0.5,
    "sparse_plus": _sparse_plus,
    "soft_shrink": lambda x: x - x.apply("Clip", -0.5, 0.5),
    "hard_shrink": lambda x: x.apply("Abs").apply("Greater", 0.5).where(x, 0.0),
    "tanh_shrink": lambda x: x - x.apply("Tanh"),
    "exponential": lambda x: x.apply("Exp"),
    "softmax": lambda x: x.apply("Softmax", axis=-1),
    "log_softmax": lambda x: x.apply("LogSoftmax", axis=-1),
}
# Older names, and TensorFlow's.
_ALIASES = {
    "swish": "silu",
    "hard_swish": "hard_silu",
    "exp": "exponential",
    "softmax_v2": "softmax",
    "log_softmax_v2": "log_softmax",
}


def function_of(call: LayerCall, setting: str) -> str | Fields:
    """The activation's name in FUNCTIONS, or the layer that was given as the activation."""
    value = call.setting(setting) or "linear"
    if isinstance(value, dict):
        if value["class_name"] != "function":
            return value
        if not is_built_in(value.get("module")):
            raise ModelFileError(
                f"its {setting} {value['config']!r:.100} is a custom function, whose code is not "
                "in the file"
            )
        value = value["config"]
    name = _ALIASES.get(value, str(value))
    if name not in FUNCTIONS:
        raise ModelFileError(f"its {setting} {name!r:.100} is a custom function, or unsupported")
    if name == "hard_sigmoid" and not call.is_since(versions.KERAS_3):
        return "hard_sigmoid_of_keras_2"
    return name


def activated(call: LayerCall, x: KerasTensor) -> KerasTensor:
    """With the layer's `activation` applied."""
    function = function_of(call, "activation")
    if isinstance(function, str):
        return FUNCTIONS[function](x)
    (y,) = tensors_in(call.conversion.call(function, LayerWeights([]), x))
    return y


def masked_softmax(
    scores: KerasTensor, mask: KerasTensor | None, zeroed: bool, axis: int = -1
) -> KerasTensor:
    """Where every score is masked the weights are equal, or with `zeroed`, zero."""
    if mask is None:
        return scores.apply("Softmax", axis=axis)
    weights = mask.where(scores, _MASKED_SCORE).apply("Softmax", axis=axis)
    return mask.where(weights, 0.0) if zeroed else weights


def _activation(call: LayerCall, x: KerasTensor) -> KerasTensor:
    return activated(call, x.cast(FLOAT)).masked(x.mask)


def _relu(call: LayerCall, x: KerasTensor) -> KerasTensor:
    slope = float(call.setting("negative_slope"))
    threshold = float(call.setting("threshold"))
    max_value = call.setting("max_value")
    if slope and not threshold and max_value is None:
        return x.apply("LeakyRelu", alpha=slope).masked(x.mask)
    y = _above(x, threshold) if threshold else x.apply("Relu")
    if max_value is not None:
        y = y.apply("Clip", 0.0, float(max_value))
    if slope:
        y += (x - threshold).apply("Min", 0.0) * slope
    return y.masked(x.mask)


def _leaky_relu(call: LayerCall, x: KerasTensor) -> KerasTensor:
    slope = call.setting("alpha" if "alpha" in call.layer["config"] else "negative_slope")
    return x.apply("LeakyRelu", alpha=float(slope)).masked(x.mask)


def _prelu(call: LayerCall, x: KerasTensor) -> KerasTensor:
    shared_axes = x.axes(call.setting("shared_axes") or [])
    shape = [1 if axis in shared_axes else x.size(axis) for axis in range(1, x.rank)]
    return x.apply("PRelu", call.weight(*shape)).masked(x.mask)


def _elu(call: LayerCall, x: KerasTensor) -> KerasTensor:
    return x.apply("Elu", alpha=float(call.setting("alpha"))).masked(x.mask)


def _thresholded_relu(call: LayerCall, x: KerasTensor) -> KerasTensor:
    return _above(x, float(call.setting("theta"))).masked(x.mask)


def _softmax(call: LayerCall, x: KerasTensor, mask: KerasTensor | None = None) -> KerasTensor:
    call.ignore("robust_masking")  # which changes only how a score is made very low
    axes = x.axes(call.setting("axis"))
    if len(axes) != 1:
        raise ModelFileError(f"it acts along the axes {axes}; only one is supported")
    mask = mask.cast(BOOL) if mask else x.mask
    zeroed = mask is not None and call.is_since(versions.SOFTMAX_ZEROES_MASKED)
    return masked_softmax(x, mask, zeroed, axes[0]).masked(mask)


CONVERTERS: dict[str, Converter] = {
    "Activation": _activation,
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    "PReLU": _prelu,
    "ELU": _elu,
    "ThresholdedReLU": _thresholded_relu,
    "Softmax": _softmax,
}
