"""Activation functions. Those that a recurrent node can name are in `BY_RECURRENT_NAME`."""

import math
from collections.abc import Callable

from rnncell.graphs.tracing.operators.computing.reductions import arg_max
from rnncell.graphs.tracing.operators.data.shapes import flatten
from rnncell.graphs.tracing.operators.registry import Call, one_of, operator
from rnncell.graphs.tracing.values.algebra import reduce
from rnncell.graphs.tracing.values.arithmetic import cast, exp, log, maximum, minimum, where
from rnncell.graphs.tracing.values.tensors import GraphTensor, apply, positions


@operator("Relu")
def relu(x: GraphTensor) -> GraphTensor:
    return maximum(x, 0)


@operator("Sigmoid")
def sigmoid(x: GraphTensor) -> GraphTensor:
    return apply("sigmoid", x)


@operator("Tanh")
def tanh(x: GraphTensor) -> GraphTensor:
    return apply("tanh", x)


@operator("Softplus")
def softplus(x: GraphTensor) -> GraphTensor:
    return apply("softplus", x)


@operator("Softsign")
def softsign(x: GraphTensor) -> GraphTensor:
    return x / (abs(x) + 1)


@operator("PRelu")
def prelu(x: GraphTensor, slope: GraphTensor) -> GraphTensor:
    return apply("prelu", x, slope)


@operator("LeakyRelu")
def leaky_relu(x: GraphTensor, *, alpha: float = 0.01) -> GraphTensor:
    return apply("prelu", x, alpha)


@operator("ThresholdedRelu")
def thresholded_relu(x: GraphTensor, *, alpha: float = 1.0) -> GraphTensor:
    return where(x > alpha, x, 0)


@operator("Elu")
def elu(x: GraphTensor, *, alpha: float = 1.0) -> GraphTensor:
    return apply("elu", x, alpha)


@operator("Selu")
def selu(x: GraphTensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> GraphTensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: GraphTensor, *, alpha: float = 1.0) -> GraphTensor:
    return relu(x) + minimum(apply("expm1", x / alpha) * alpha, 0)


@operator("HardSigmoid")
def hard_sigmoid(x: GraphTensor, *, alpha: float = 0.2, beta: float = 0.5) -> GraphTensor:
    return minimum(maximum(x * alpha + beta, 0), 1)


@operator("HardSwish")
def hard_swish(x: GraphTensor) -> GraphTensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: GraphTensor, *, alpha: float = 1.0) -> GraphTensor:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@operator("Mish")
def mish(x: GraphTensor) -> GraphTensor:
    return x * tanh(softplus(x))


@operator("Gelu")
def gelu(x: GraphTensor, *, approximate: str = "none") -> GraphTensor:
    one_of("approximate", approximate, "none", "tanh")
    if approximate == "none":
        return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)
    # (1 + tanh(y)) / 2 is sigmoid(2 y).
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (x * x * (0.044715 * scale) + scale))


@operator("Shrink")
def shrink(x: GraphTensor, *, bias: float = 0.0, lambd: float = 0.5) -> GraphTensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


def _softmax(x: GraphTensor) -> GraphTensor:
    odds = exp(x - reduce("maximum", x, keepdims=True))
    return odds * (1 / reduce("add", odds, keepdims=True))


def _log_softmax(x: GraphTensor) -> GraphTensor:
    shifted = x - reduce("maximum", x, keepdims=True)
    return shifted - log(reduce("add", exp(shifted), keepdims=True))


def _hardmax(x: GraphTensor) -> GraphTensor:
    return cast(arg_max(x, axis=-1).equals(positions(x.shape[-1])), x.dtype)


_OVER_LAST_AXIS = {"Softmax": _softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}


@operator(*_OVER_LAST_AXIS)
def over_axis(x: GraphTensor, *, axis: int | None = None, call: Call) -> GraphTensor:
    function = _OVER_LAST_AXIS[call.node.op]
    if call.opset < 13:  # over all axes from `axis` on
        return function(flatten(x, axis=1 if axis is None else axis)).reshape(*x.shape)
    axis = -1 if axis is None else axis
    return function(x.moveaxis(axis, -1)).moveaxis(-1, axis)


def _affine(x: GraphTensor, *, alpha: float, beta: float) -> GraphTensor:
    return x * alpha + beta


def _scaled_tanh(x: GraphTensor, *, alpha: float, beta: float) -> GraphTensor:
    return tanh(x * beta) * alpha


BY_RECURRENT_NAME: dict[str, Callable[..., GraphTensor]] = {
    "relu": relu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "affine": _affine,
    "leakyrelu": leaky_relu,
    "thresholdedrelu": thresholded_relu,
    "scaledtanh": _scaled_tanh,
    "hardsigmoid": hard_sigmoid,
    "elu": elu,
    "softsign": softsign,
    "softplus": softplus,
}
