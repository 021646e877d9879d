"""The nodes that become layers. Each adds its layer to the chain and returns its result's tags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.onnx.graph import OnnxNode
from rnncell.importers.onnx.tracing.tags import TaggedChain
from rnncell.importers.source import Array, Arrays


@dataclass
class NodeCall:
    """A node, with its inputs sorted into tags and known values."""

    node: OnnxNode
    opset: int
    signal: TaggedChain
    tagged: Arrays
    known: Arrays

    def is_tagged(self, index: int) -> bool:
        return self.node.inputs[index] in self.tagged

    def tags(self, index: int = 0) -> Array:
        if not self.is_tagged(index):
            raise ModelFileError(f"its input {index} is a constant, where a layer takes its data")
        return self.tagged[self.node.inputs[index]]

    def constant(self, index: int) -> Array:
        if self.is_tagged(index):
            raise ModelFileError(f"its input {index} is computed, where a layer takes a constant")
        return self.known[self.node.inputs[index]]

    def optional(self, index: int) -> Array | None:
        return self.constant(index) if any(self.node.inputs[index : index + 1]) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def require(self, **allowed: Any) -> None:
        """Refuse these attributes at any other value."""
        for name, value in allowed.items():
            if self.attribute(name, value) != value:
                raise ModelFileError(f"{name} is {self.attribute(name)}; only {value} is supported")


def _result(signal: TaggedChain, rows: Array) -> Array:
    signal.advance()
    return signal.tags_of(rows)


def _along(call: NodeCall, axis: int, type: str, to_end: bool = False, **fields: Any) -> Array:
    """A layer on the frames that lie along `axis` or, with `to_end`, along all axes from it on."""
    tags = call.tags()
    axis %= tags.ndim
    moved = tags.reshape(*tags.shape[:axis], -1) if to_end else np.moveaxis(tags, axis, -1)
    rows = call.signal.frames(moved)
    call.signal.chain.add(type, **fields)
    result = _result(call.signal, rows)
    return result.reshape(tags.shape) if to_end else np.moveaxis(result, -1, axis)


def _affine(signal: TaggedChain, tags: Array, scale: Any = None, shift: Any = None) -> Array:
    for values, add in ((scale, signal.chain.add_scale), (shift, signal.chain.add_shift)):
        if values is not None:
            tags, values = np.broadcast_arrays(tags, values)
            rows, features = signal.place(tags)
            table = np.empty((signal.stage.rows, signal.stage.width))
            table[rows, features] = values
            if not np.array_equal(table[1:], table[:-1], equal_nan=True):
                raise ModelFileError("its constant differs between steps or rows")
            add(table[0])
            tags = signal.advance().tags[rows, features]
    return tags


def _arithmetic(call: NodeCall) -> Array:
    op, data_first = call.node.op, call.is_tagged(0)
    if data_first and call.is_tagged(1):
        if op == "Add":
            return _sum_of_directions(call)
        raise ModelFileError("it combines two computed tensors, and a cell is a plain chain")
    tags = call.tags(0 if data_first else 1)
    constant = call.constant(1 if data_first else 0).astype(np.float64)
    match op, data_first:
        case "Add", _:
            return _affine(call.signal, tags, shift=constant)
        case "Sub", True:
            return _affine(call.signal, tags, shift=-constant)
        case "Sub", False:
            return _affine(call.signal, tags, -1.0, constant)
        case "Mul", _:
            return _affine(call.signal, tags, constant)
        case "Div", True if constant.all():
            return _affine(call.signal, tags, 1 / constant)
    raise ModelFileError("it divides by a computed tensor, or by zero")


def _halves(call: NodeCall) -> tuple[Array, Array] | None:
    """Rows and features of the first input, if the second is the other half of its frames."""
    if call.tags(0).shape != call.tags(1).shape:
        return None
    rows, features = call.signal.place(np.sort([call.tags(0), call.tags(1)], axis=0))
    if (rows[0] != rows[1]).any() or (
        2 * (features[1] - features[0]) != call.signal.stage.width
    ).any():
        return None
    return rows[0], features[0]


def _sum_of_directions(call: NodeCall) -> Array:
    chain = call.signal.chain
    if len(chain.parts) == 1 and (top := chain.parts[0][1].fields)["direction"] == "bidirectional":
        halves = _halves(call)
        if halves and all(layer["type"] in ("last_step", "final_states") for layer in chain.after):
            top["direction"] = "bidirectional_sum"
            return call.signal.advance().tags[halves]
    raise ModelFileError("it adds two computed tensors, and a cell is a plain chain")


def _magnitude(call: NodeCall) -> Array:
    if not (halves := _halves(call)):
        raise ModelFileError("the real and imaginary parts must be the halves of one frame")
    call.signal.chain.add("magnitude")
    return call.signal.advance().tags[halves]


def _dense(signal: TaggedChain, tags: Array, weight: Array, bias: Array | None = None) -> Array:
    if weight.ndim != 2:
        raise ModelFileError(f"its weight must be a matrix, got shape {weight.shape}")
    rows = signal.frames(tags)
    signal.chain.add_dense(weight)
    return _affine(signal, _result(signal, rows), shift=bias)


def _gemm(call: NodeCall) -> Array:
    tags = call.tags().T if call.attribute("transA") else call.tags()
    weight = call.constant(1).T if call.attribute("transB") else call.constant(1)
    if (bias := call.optional(2)) is not None:
        bias = bias * call.attribute("beta", 1.0)
    return _dense(call.signal, tags, weight * call.attribute("alpha", 1.0), bias)


def _conv(call: NodeCall) -> Array:
    signal, tags, weight, bias = call.signal, call.tags(), call.constant(1), call.optional(2)
    if weight.ndim != 3:
        raise ModelFileError("only 1-D convolutions are supported")
    call.require(group=1, dilations=[1])
    if call.attribute("auto_pad") != "VALID":
        call.require(auto_pad="NOTSET")
    (left, right), (stride,) = call.attribute("pads", (0, 0)), call.attribute("strides", (1,))
    if left != right:
        raise ModelFileError(f"pads must be equal at both ends, got {left} and {right}")
    outputs, inputs, size = weight.shape
    if tags.shape[1:-1] != (inputs,):
        raise ModelFileError(f"it takes (batch, {inputs}, length), and gets {tags.shape}")
    if (size, stride, left, inputs) == (1, 1, 0, signal.stage.width):
        return _dense(signal, tags.swapaxes(1, 2), weight[..., 0].T, bias).swapaxes(1, 2)
    rows = signal.frames(tags, axes=2)
    sizes = {"in_channels": inputs, "out_channels": outputs, "kernel_size": size}
    signal.chain.add("conv1d", **sizes, stride=stride, padding=left, weight=weight, bias=bias)
    return _result(signal, rows).reshape(len(rows), outputs, -1)


def _pad(call: NodeCall) -> Array:
    signal, tags, axes = call.signal, call.tags(), call.optional(3)
    pads = np.zeros((2, tags.ndim), int)
    amounts = call.attribute("pads") or call.constant(1)
    pads[:, slice(None) if axes is None else axes] = np.reshape(amounts, (2, -1))
    if call.attribute("mode") != "reflect" or pads[:, :-1].any():
        raise ModelFileError("only reflect padding of the last axis is supported")
    axes_of_frame = 1 if signal.chain.frame.length == 1 else 2
    rows = signal.frames(tags, axes_of_frame)
    if axes_of_frame == 2 and tags.shape[-1] != signal.chain.frame.length:
        raise ModelFileError("it pads across channels")
    signal.chain.add("reflect_pad", left=int(pads[0, -1]), right=int(pads[1, -1]))
    return _result(signal, rows).reshape(*tags.shape[:-1], -1)


def embedding(call: NodeCall) -> Array:
    """A Gather whose indices are the model's input."""
    signal, table = call.signal, call.constant(0)
    call.require(axis=0)
    if signal.chain.before or signal.chain.parts or table.ndim != 2:
        raise ModelFileError("an embedding must be the first layer, and its table a matrix")
    rows = signal.frames(call.tags(1)[..., None])
    signal.chain.add_embedding(table)
    return _result(signal, rows)


def _activation(type: str, default_alpha: float | None = None) -> Callable[[NodeCall], Array]:
    def add(call: NodeCall) -> Array:
        places = call.signal.place(call.tags())
        call.signal.chain.add(type, alpha=call.attribute("alpha", default_alpha))
        return call.signal.advance().tags[places]

    return add


def _softmax(call: NodeCall) -> Array:
    type, is_old = "softmax" if call.node.op == "Softmax" else "log_softmax", call.opset < 13
    return _along(call, call.attribute("axis", 1 if is_old else -1), type, to_end=is_old)


def _argmax(call: NodeCall) -> Array:
    call.require(select_last_index=0)
    result = _along(call, axis := call.attribute("axis", 0), "argmax")
    return result if call.attribute("keepdims", 1) else result.squeeze(axis)


def _layer_norm(call: NodeCall) -> Array:
    axis, epsilon = call.attribute("axis", -1), call.attribute("epsilon", 1e-5)
    tags = _along(call, axis, "layer_norm", to_end=True, epsilon=epsilon)
    return _affine(call.signal, tags, call.constant(1), call.optional(2))


def _fused_norm(type: str) -> Callable[[NodeCall], Array]:
    return lambda call: _along(call, call.attribute("axis"), type, epsilon=call.constant(1).item())


def _lp_norm(call: NodeCall) -> Array:
    call.require(p=2)
    return _along(call, call.attribute("axis", -1), "l2_norm")


def _batch_norm(call: NodeCall) -> Array:
    call.require(training_mode=0)
    scale, shift, mean, variance = (call.constant(i).astype(np.float64) for i in range(1, 5))
    tags = _affine(call.signal, np.moveaxis(call.tags(), 1, -1), shift=-mean)
    scale = scale / np.sqrt(variance + call.attribute("epsilon", 1e-5))
    return np.moveaxis(_affine(call.signal, tags, scale, shift), -1, 1)


def _mean(call: NodeCall) -> Array:
    signal, axes = call.signal, call.attribute("axes") or call.optional(1)
    if call.node.op == "GlobalAveragePool":
        axes = range(2, call.tags().ndim)
    if axes is None or len(axes) != 1:
        raise ModelFileError("it must reduce exactly one axis, the steps")
    rows, features = (np.moveaxis(each, axes[0], 0) for each in signal.place(call.tags()))
    over_time = len(rows) == signal.steps and signal.stage.rows == signal.steps * signal.batch
    if not over_time or np.ptp(rows % signal.batch, 0).any() or np.ptp(features, 0).any():
        raise ModelFileError("only a mean over all steps is supported")
    if signal.lengths is not None:
        raise ModelFileError("its mean counts padded steps, and a cell's counts the valid ones")
    signal.chain.add("mean")
    result = signal.advance(signal.batch).tags[rows[0] % signal.batch, features[0]]
    return np.expand_dims(result, axes[0]) if call.attribute("keepdims", 1) else result


LAYERS: dict[str, Callable[[NodeCall], Array]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    "Neg": lambda call: _affine(call.signal, call.tags(), -1.0),
    "MatMul": lambda call: _dense(call.signal, call.tags(), call.constant(1)),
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
