"""Norms. The optimiser folds a known scale and shift into the product before them."""

import onnx
from numpy.lib.array_utils import normalize_axis_index

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, Ints, one_of, operator
from rnncell.graphs.tracing.values.algebra import mean, reduce
from rnncell.graphs.tracing.values.arithmetic import power, sqrt, where
from rnncell.graphs.tracing.values.tensors import GraphTensor, pad, stack

_FLOAT = onnx.TensorProto.FLOAT


@operator("BatchNormalization")
def batch_normalization(
    x: GraphTensor,
    scale: GraphTensor,
    shift: GraphTensor,
    centre: GraphTensor,
    variance: GraphTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    call: Call,
) -> GraphTensor:
    del momentum  # it is for training
    if training_mode or any(call.node.outputs[1:]):
        raise NotTraceable("it is in training mode")
    one_of("spatial", spatial, 1)
    factor = scale / sqrt(variance + epsilon)
    return x * _by_channel(factor, x) + _by_channel(shift - centre * factor, x)


@operator("LayerNormalization")
def layer_normalization(
    x: GraphTensor,
    scale: GraphTensor,
    shift: GraphTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
    one_of("stash_type", stash_type, _FLOAT)
    axes = _axes_from(axis, x)
    centre = mean(x, axes)
    centred = x - centre
    factor = _inverse_root_mean_square(centred, axes, epsilon)
    y = centred * factor * scale
    return y if shift is None else y + shift, centre, factor


@operator("RMSNormalization")
def rms_normalization(
    x: GraphTensor,
    scale: GraphTensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
) -> GraphTensor:
    one_of("stash_type", stash_type, _FLOAT)
    return x * _inverse_root_mean_square(x, _axes_from(axis, x), epsilon) * scale


@operator("InstanceNormalization")
def instance_normalization(
    x: GraphTensor, scale: GraphTensor, shift: GraphTensor, *, epsilon: float = 1e-5
) -> GraphTensor:
    standard = _standardized(x, _axes_from(2, x), epsilon)
    return standard * _by_channel(scale, x) + _by_channel(shift, x)


@operator("GroupNormalization")
def group_normalization(
    x: GraphTensor,
    scale: GraphTensor,
    shift: GraphTensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = _FLOAT,
    call: Call,
) -> GraphTensor:
    one_of("stash_type", stash_type, _FLOAT)
    groups = _standardized(x.reshape(x.shape[0], num_groups, -1), [2], epsilon)
    if call.opset < 21:  # a scale and a shift for each group, not for each channel
        return (groups * scale[:, None] + shift[:, None]).reshape(*x.shape)
    return groups.reshape(*x.shape) * _by_channel(scale, x) + _by_channel(shift, x)


@operator("LpNormalization")
def lp_normalization(x: GraphTensor, *, axis: int = -1, p: int = 2) -> GraphTensor:
    one_of("p", p, 1, 2)
    norm = power(reduce("add", power(abs(x), p), [axis], keepdims=True), 1 / p)
    return where(norm.equals(0), 0, x / norm)


@operator("LRN")
def local_response_normalization(
    x: GraphTensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> GraphTensor:
    squares = pad(x * x, 1, (size - 1) // 2, size // 2)
    channels = x.shape[1]
    x.allocate([size, x.size])
    neighbours = stack([squares[:, start : start + channels] for start in range(size)], -1)
    return x / power(reduce("add", neighbours) * (alpha / size) + bias, beta)


def _axes_from(axis: int, x: GraphTensor) -> Ints:
    return range(normalize_axis_index(axis, x.ndim), x.ndim)


def _by_channel(values: GraphTensor, x: GraphTensor) -> GraphTensor:
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))


def _inverse_root_mean_square(x: GraphTensor, axes: Ints, epsilon: float) -> GraphTensor:
    return 1 / sqrt(mean(x * x, axes) + epsilon)


def _standardized(x: GraphTensor, axes: Ints, epsilon: float) -> GraphTensor:
    centred = x - mean(x, axes)
    return centred * _inverse_root_mean_square(centred, axes, epsilon)
