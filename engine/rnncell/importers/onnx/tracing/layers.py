"""The nodes that become layers. Each adds its layer to the chain and returns its result's tags."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.onnx.tracing.call import NodeCall
from rnncell.importers.onnx.tracing.tags import TagTracker
from rnncell.importers.source import Array


def _result(tracker: TagTracker, rows: Array) -> Array:
    tracker.advance()
    return tracker.tags_of(rows)


def _along(call: NodeCall, axis: int, type: str, to_end: bool = False, **fields: Any) -> Array:
    """A layer on the frames that lie along `axis` or, with `to_end`, along all axes from it on."""
    tags = call.tags()
    axis %= tags.ndim
    moved = tags.reshape(*tags.shape[:axis], -1) if to_end else np.moveaxis(tags, axis, -1)
    rows = call.tracker.frames(moved)
    call.tracker.chain.add(type, **fields)
    result = _result(call.tracker, rows)
    return result.reshape(tags.shape) if to_end else np.moveaxis(result, -1, axis)


def _affine(tracker: TagTracker, tags: Array, scale: Any = None, shift: Any = None) -> Array:
    """tags * scale + shift, with constants that broadcast as ONNX's do."""
    if scale is not None:
        tags = _per_feature(tracker, tags, scale, tracker.chain.add_scale)
    if shift is not None:
        tags = _per_feature(tracker, tags, shift, tracker.chain.add_shift)
    return tags


def _per_feature(
    tracker: TagTracker, tags: Array, constant: Any, add_layer: Callable[[Array], None]
) -> Array:
    """A layer with one number for each feature, which must be the same in every row."""
    tags, constant = np.broadcast_arrays(tags, constant)
    tracker.limits.check_tensor(tags.size)
    rows, features = tracker.place(tags)
    table = np.empty((tracker.current.rows, tracker.current.width))
    table[rows, features] = constant
    if not np.array_equal(table[1:], table[:-1], equal_nan=True):
        raise ModelFileError("its constant differs between steps or rows")
    add_layer(table[0].copy())  # a view would keep the whole table
    result: Array = tracker.advance().tags[rows, features]
    return result


def _arithmetic(call: NodeCall) -> Array:
    op = call.node.op
    data_first = call.is_tagged(0)
    if data_first and call.is_tagged(1):
        if op == "Add":
            return _sum_of_directions(call)
        raise ModelFileError("it combines two computed tensors, and a cell is a plain chain")
    tags = call.tags(0 if data_first else 1)
    constant = call.constant(1 if data_first else 0).astype(np.float64)
    match op, data_first:
        case "Add", _:
            return _affine(call.tracker, tags, shift=constant)
        case "Sub", True:
            return _affine(call.tracker, tags, shift=-constant)
        case "Sub", False:
            return _affine(call.tracker, tags, -1.0, constant)
        case "Mul", _:
            return _affine(call.tracker, tags, constant)
        case "Div", True if constant.all():
            return _affine(call.tracker, tags, 1 / constant)
    raise ModelFileError("it divides by a computed tensor, or by zero")


def _halves(call: NodeCall) -> tuple[Array, Array] | None:
    """Rows and features of the first input, if the second is the other half of its frames."""
    if call.tags(0).shape != call.tags(1).shape:
        return None
    rows, features = call.tracker.place(np.stack([call.tags(0), call.tags(1)]))
    features = np.sort(features, axis=0)
    distance = features[1] - features[0]
    if (rows[0] != rows[1]).any() or (2 * distance != call.tracker.current.width).any():
        return None
    return rows[0], features[0]


def _sum_of_directions(call: NodeCall) -> Array:
    chain = call.tracker.chain
    top = chain.parts[-1][1].fields if chain.parts else {}
    if top.get("direction") == "bidirectional":
        halves = _halves(call)
        if halves and all(layer["type"] in ("last_step", "final_states") for layer in chain.after):
            top["direction"] = "bidirectional_sum"
            return call.tracker.advance().tags[halves]
    raise ModelFileError("it adds two computed tensors, and a cell is a plain chain")


def _magnitude(call: NodeCall) -> Array:
    halves = _halves(call)
    if not halves:
        raise ModelFileError("the real and imaginary parts must be the halves of one frame")
    call.tracker.chain.add("magnitude")
    return call.tracker.advance().tags[halves]


def _dense(tracker: TagTracker, tags: Array, weight: Array, bias: Array | None = None) -> Array:
    if weight.ndim != 2:
        raise ModelFileError(f"its weight must be a matrix, got shape {weight.shape}")
    rows = tracker.frames(tags)
    tracker.chain.add_dense(weight)
    return _affine(tracker, _result(tracker, rows), shift=bias)


def _gemm(call: NodeCall) -> Array:
    tags = call.tags().T if call.attribute("transA") else call.tags()
    weight = call.constant(1).T if call.attribute("transB") else call.constant(1)
    bias = call.optional(2)
    if bias is not None:
        bias = bias * call.attribute("beta", 1.0)
    return _dense(call.tracker, tags, weight * call.attribute("alpha", 1.0), bias)


def _conv(call: NodeCall) -> Array:
    tracker = call.tracker
    tags = call.tags()
    weight = call.constant(1)
    bias = call.optional(2)
    if weight.ndim != 3:
        raise ModelFileError("only 1-D convolutions are supported")
    call.require(group=1, dilations=[1])
    if call.attribute("auto_pad") != "VALID":
        call.require(auto_pad="NOTSET")
    left, right = call.attribute("pads", (0, 0))
    (stride,) = call.attribute("strides", (1,))
    if left != right:
        raise ModelFileError(f"pads must be equal at both ends, got {left} and {right}")
    outputs, inputs, size = weight.shape
    if tags.shape[1:-1] != (inputs,):
        raise ModelFileError(f"it takes (batch, {inputs}, length), and gets {tags.shape}")
    is_pointwise = size == 1 and stride == 1 and left == 0
    if is_pointwise and inputs == tracker.current.width:
        return _dense(tracker, tags.swapaxes(1, 2), weight[..., 0].T, bias).swapaxes(1, 2)
    rows = tracker.frames(tags, axes=2)
    sizes = {"in_channels": inputs, "out_channels": outputs, "kernel_size": size}
    tracker.chain.add("conv1d", **sizes, stride=stride, padding=left, weight=weight, bias=bias)
    return _result(tracker, rows).reshape(len(rows), outputs, -1)


def _pad(call: NodeCall) -> Array:
    tracker = call.tracker
    tags = call.tags()
    axes = call.optional(3)
    pads = np.zeros((2, tags.ndim), int)
    amounts = call.attribute("pads") or call.constant(1)
    pads[:, slice(None) if axes is None else axes] = np.reshape(amounts, (2, -1))
    if call.attribute("mode") != "reflect" or pads[:, :-1].any():
        raise ModelFileError("only reflect padding of the last axis is supported")
    axes_of_frame = 1 if tracker.chain.frame.length == 1 else 2
    rows = tracker.frames(tags, axes_of_frame)
    if axes_of_frame == 2 and tags.shape[-1] != tracker.chain.frame.length:
        raise ModelFileError("it pads across channels")
    tracker.chain.add("reflect_pad", left=int(pads[0, -1]), right=int(pads[1, -1]))
    return _result(tracker, rows).reshape(*tags.shape[:-1], -1)


def embedding(call: NodeCall) -> Array:
    """A Gather whose indices are the model's input."""
    tracker = call.tracker
    table = call.constant(0)
    call.require(axis=0)
    if tracker.chain.before or tracker.chain.parts or table.ndim != 2:
        raise ModelFileError("an embedding must be the first layer, and its table a matrix")
    rows = tracker.frames(call.tags(1)[..., None])
    tracker.chain.add_embedding(table)
    return _result(tracker, rows)


def _activation(type: str, default_alpha: float | None = None) -> Callable[[NodeCall], Array]:
    def add(call: NodeCall) -> Array:
        places = call.tracker.place(call.tags())
        call.tracker.chain.add(type, alpha=call.attribute("alpha", default_alpha))
        return call.tracker.advance().tags[places]

    return add


def _softmax(call: NodeCall) -> Array:
    type = "softmax" if call.node.op == "Softmax" else "log_softmax"
    is_old = call.opset < 13  # then it acts on all the axes from `axis` on
    return _along(call, call.attribute("axis", 1 if is_old else -1), type, to_end=is_old)


def _argmax(call: NodeCall) -> Array:
    call.require(select_last_index=0)
    axis = call.attribute("axis", 0)
    result = _along(call, axis, "argmax")
    return result if call.attribute("keepdims", 1) else result.squeeze(axis)


def _layer_norm(call: NodeCall) -> Array:
    axis = call.attribute("axis", -1)
    epsilon = call.attribute("epsilon", 1e-5)
    tags = _along(call, axis, "layer_norm", to_end=True, epsilon=epsilon)
    return _affine(call.tracker, tags, call.constant(1), call.optional(2))


def _fused_norm(type: str) -> Callable[[NodeCall], Array]:
    return lambda call: _along(call, call.attribute("axis"), type, epsilon=call.constant(1).item())


def _lp_norm(call: NodeCall) -> Array:
    call.require(p=2)
    return _along(call, call.attribute("axis", -1), "l2_norm")


def _batch_norm(call: NodeCall) -> Array:
    call.require(training_mode=0)
    scale, shift, mean, variance = (call.constant(i).astype(np.float64) for i in range(1, 5))
    tags = _affine(call.tracker, np.moveaxis(call.tags(), 1, -1), shift=-mean)
    scale = scale / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return np.moveaxis(_affine(call.tracker, tags, scale, shift), -1, 1)


def _mean(call: NodeCall) -> Array:
    tracker = call.tracker
    axes = call.attribute("axes") or call.optional(1)
    if call.node.op == "GlobalAveragePool":
        axes = range(2, call.tags().ndim)
    if axes is None or len(axes) != 1:
        raise ModelFileError("it must reduce exactly one axis, the steps")
    rows, features = (np.moveaxis(each, axes[0], 0) for each in tracker.place(call.tags()))
    over_time = len(rows) == tracker.steps and tracker.current.rows == tracker.steps * tracker.batch
    if not over_time or np.ptp(rows % tracker.batch, 0).any() or np.ptp(features, 0).any():
        raise ModelFileError("only a mean over all steps is supported")
    if tracker.lengths is not None:
        raise ModelFileError("its mean counts padded steps, and a cell's counts the valid ones")
    tracker.chain.add("mean")
    result = tracker.advance(tracker.batch).tags[rows[0] % tracker.batch, features[0]]
    return np.expand_dims(result, axes[0]) if call.attribute("keepdims", 1) else result


LAYERS: dict[str, Callable[[NodeCall], Array]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    "Neg": lambda call: _affine(call.tracker, call.tags(), -1.0),
    "MatMul": lambda call: _dense(call.tracker, call.tags(), call.constant(1)),
    "Gemm": _gemm,
    "Conv": _conv,
    "Pad": _pad,
    "Relu": _activation("relu"),
    "LeakyRelu": _activation("leaky_relu", 0.01),
    "Elu": _activation("elu", 1.0),
    "Sigmoid": _activation("sigmoid"),
    "Tanh": _activation("tanh"),
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "ArgMax": _argmax,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _lp_norm,
    "BatchNormalization": _batch_norm,
    "ReduceMean": _mean,
    "GlobalAveragePool": _mean,
    "Magnitude": _magnitude,
    "L2Norm": _fused_norm("l2_norm"),
    "Standardize": _fused_norm("layer_norm"),
}
