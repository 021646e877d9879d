"""Plain arithmetic and slicing between layers: Keras 3's `keras.ops`, and Keras 2's TFOpLambda.

Each function takes the operation's arguments under their names, so it refuses any other.
"""

from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion.builder import BOOL, END, FLOAT, KerasTensor, concatenate
from rnncell.importers.keras.conversion.call import (
    Converter,
    LayerCall,
    Result,
    call_with,
    tensors_in,
)
from rnncell.importers.keras.conversion.layers.activations import FUNCTIONS
from rnncell.importers.source import Fields

# Our name for an argument that Keras or TensorFlow calls something else.
_ARGUMENTS = {
    **{"x1": "x", "x2": "y", "b": "y", "slice_spec": "key", "perm": "axes", "newshape": "shape"},
    **{"x_min": "low", "x_max": "high", "clip_value_min": "low", "clip_value_max": "high"},
}
_ARGUMENTS |= dict.fromkeys(("indices_or_sections", "num_or_size_splits"), "parts")
_LOGICAL = ("And", "Or")
_ON_INTEGERS_TOO = ("Add", "Sub", "Mul", "Max", "Min")


def is_operation(layer: Fields) -> bool:
    """Keras 3 lists operations among the layers, some under a layer's name, such as Add."""
    if "module" in layer:
        return ".ops" in layer["module"]
    calls = layer.get("inbound_nodes") or [None]
    return isinstance(calls[0], dict) and "args" in calls[0] and "trainable" not in layer["config"]


def keras_operation(call: LayerCall, /, *args: Any, **kwargs: Any) -> Result:
    """Its settings are those of its arguments that are no tensors."""
    name = call.class_name.lower()
    return _run(name, call.class_name, args, call.other_settings() | kwargs)


def _tensorflow_operation(call: LayerCall, /, *args: Any, **kwargs: Any) -> Result:
    call.ignore("dtype")  # of the layer, which does not cast what passes through it
    function = call.setting("function")
    name = function.rpartition(".")[2].removeprefix("reduce_").replace("_", "")
    kwargs.pop("name", None)
    return _run(name, f"tf.{function}", args, kwargs)


def _run(name: str, title: str, args: tuple[Any, ...], kwargs: Fields) -> Result:
    if name not in _OPERATIONS:
        raise ModelFileError(f"the operation {title!r:.100} is not supported")
    renamed = {_ARGUMENTS.get(key, key): value for key, value in kwargs.items()}
    result = call_with(_OPERATIONS[name], *args, **renamed)
    return result if isinstance(result, list) else result.masked(None)  # none passes a mask on


def _binary(op: str, x: Any, y: Any) -> KerasTensor:
    tensors = [each for each in (x, y) if isinstance(each, KerasTensor)]
    type = tensors[0].type
    is_whole = all(
        each.type == type if isinstance(each, KerasTensor) else np.asarray(each).dtype.kind == "i"
        for each in (x, y)
    )
    if op in _LOGICAL:
        type = BOOL
    elif not (is_whole and op in _ON_INTEGERS_TOO and type != BOOL):
        type = FLOAT
    builder = tensors[0].builder
    return builder.node(op, *(builder.constant(each, type).cast(type) for each in (x, y)))


def _unary(op: str, x: KerasTensor) -> KerasTensor:
    return x.cast(BOOL if op == "Not" else FLOAT).apply(op)


def _activation(name: str, x: KerasTensor) -> KerasTensor:
    return FUNCTIONS[name](x.cast(FLOAT))


def _axes(x: KerasTensor, axis: int | list[int] | None) -> list[int]:
    return x.axes(range(x.rank) if axis is None else axis)


def _reduction(op: str, x: KerasTensor, axis: Any = None, keepdims: bool = False) -> KerasTensor:
    if op == "Any":
        return x.any(_axes(x, axis), keepdims)
    if op == "All":
        return x.all(_axes(x, axis), keepdims)
    return x.cast(FLOAT).reduce(op, _axes(x, axis), keepdims)


def _get_item(x: KerasTensor, key: Any) -> KerasTensor:
    keys = key if isinstance(key, list) else [key]
    if all(isinstance(each, int) for each in keys) and len(keys) > 1:
        raise ModelFileError("an index of several integers is not supported")
    axis = 0
    for place, each in enumerate(keys):
        if each is ...:
            axis = x.rank - sum(later is not None for later in keys[place + 1 :])
        elif each is None:
            x = x.unsqueeze(axis)
            axis += 1
        elif isinstance(each, int):
            x = x.apply("Gather", each, axis=axis)
        elif isinstance(each, slice):
            x = _sliced(x, axis, each)
            axis += 1
        else:
            raise ModelFileError("only integers, slices, None and ... are supported in an index")
    return x


def _sliced(x: KerasTensor, axis: int, cut: slice) -> KerasTensor:
    if not all(isinstance(each, int | None) for each in (cut.start, cut.stop, cut.step)):
        raise ModelFileError("only integers are supported as the bounds of a slice")
    if cut == slice(None):
        return x
    step = cut.step or 1
    first, last = (0, END) if step > 0 else (-1, -END)
    start = first if cut.start is None else cut.start
    stop = last if cut.stop is None else cut.stop
    return x.apply("Slice", [start], [stop], [axis], [step])


def _squeeze(x: KerasTensor, axis: Any = None) -> KerasTensor:
    if axis is None:
        raise ModelFileError("it must name the axes to squeeze")
    return x.squeeze(*x.axes(axis))


def _reshape(x: KerasTensor, shape: Any) -> KerasTensor:
    sizes = shape if isinstance(shape, list) else [shape]
    if not all(isinstance(size, int) and size for size in sizes):
        raise ModelFileError("only a shape of fixed sizes and -1 is supported")
    return x.reshape(*sizes)


def _transpose(
    x: KerasTensor, axes: list[int] | None = None, conjugate: bool = False
) -> KerasTensor:
    return x.transpose(*map(x.axis, axes or range(x.rank)[::-1]))  # real numbers are conjugate


def _cast(x: KerasTensor, dtype: str) -> KerasTensor:
    if dtype not in ("float32", "int32", "int64", "bool"):
        raise ModelFileError(f"a cast to {dtype!r:.100} is not supported")
    return x.cast(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _convert_to_tensor(x: KerasTensor, dtype: str | None = None) -> KerasTensor:
    return _cast(x, dtype) if dtype else x


def _broadcast_to(x: KerasTensor, shape: list[int | None]) -> KerasTensor:
    """Keras writes None for a size that is open, and so stays as it is."""
    return x.apply("Expand", [size or 1 for size in shape])


def _ones_like(x: KerasTensor, dtype: str | None = None) -> KerasTensor:
    return _filled(1.0, x, dtype)


def _zeros_like(x: KerasTensor, dtype: str | None = None) -> KerasTensor:
    return _filled(0.0, x, dtype)


def _filled(value: float, x: KerasTensor, dtype: str | None) -> KerasTensor:
    filled = x.builder.node("Expand", value, x.sizes()).shaped(x.shape)
    return _cast(filled, dtype) if dtype else filled.cast(x.type)


def _concatenate(xs: list[KerasTensor], axis: int = 0) -> KerasTensor:
    tensors = tensors_in(xs)
    if len({x.type for x in tensors}) == 1:
        return concatenate(tensors, axis)
    return concatenate([x.cast(FLOAT) for x in tensors], axis)


def _split(x: KerasTensor, parts: Any, axis: int = 0) -> list[KerasTensor]:
    if not isinstance(parts, int) or not 0 < parts <= (x.size(axis) or 0):
        raise ModelFileError("only a split of a fixed axis into equal parts is supported")
    return x.builder.node_with_outputs(parts, "Split", x, axis=axis, num_outputs=parts)


def _matmul(x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> KerasTensor:
    builder = (x if isinstance(x, KerasTensor) else y).builder
    left, right = (builder.constant(each, FLOAT).cast(FLOAT) for each in (x, y))
    left = left.move_axis(-1, -2) if transpose_a else left
    right = right.move_axis(-1, -2) if transpose_b else right
    result: KerasTensor = left @ right
    return result


_BINARY = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "maximum": "Max", "minimum": "Min"},
    **{"divide": "Div", "truedivide": "Div", "truediv": "Div", "power": "Pow", "pow": "Pow"},
    **{"equal": "Equal", "eq": "Equal", "less": "Less", "greater": "Greater"},
    **{"lessequal": "LessOrEqual", "greaterequal": "GreaterOrEqual"},
    **{"logicaland": "And", "logicalor": "Or"},
}
_UNARY = {
    **{"negative": "Neg", "abs": "Abs", "absolute": "Abs", "sqrt": "Sqrt", "exp": "Exp"},
    **{"log": "Log", "sin": "Sin", "cos": "Cos", "logicalnot": "Not"},
}
# By Keras's class or TensorFlow's function, in lower case and without underscores.
_OPERATIONS: dict[str, Converter] = {
    **{name: partial(_binary, op) for name, op in _BINARY.items()},
    **{name: partial(_unary, op) for name, op in _UNARY.items()},
    **{op.lower(): partial(_reduction, op) for op in ("Sum", "Mean", "Max", "Min", "Any", "All")},
    **{
        name: partial(_activation, name)
        for name in ("relu", "tanh", "sigmoid", "silu", "softplus", "softsign", "selu")
    },
    "notequal": lambda x, y: _binary("Equal", x, y).apply("Not"),
    "square": lambda x: x * x,
    "softmax": lambda x, axis=-1: x.apply("Softmax", axis=axis),
    "clip": lambda x, low, high: _binary("Min", _binary("Max", x, low), high),
    "clipbyvalue": lambda x, low, high: _binary("Min", _binary("Max", x, low), high),
    "matmul": _matmul,
    "getitem": _get_item,
    "expanddims": lambda x, axis: x.unsqueeze(*np.ravel(axis).tolist()),
    "squeeze": _squeeze,
    "reshape": _reshape,
    "transpose": _transpose,
    "concatenate": _concatenate,
    "concat": _concatenate,
    "stack": lambda xs, axis=0: _concatenate([x.unsqueeze(axis) for x in tensors_in(xs)], axis),
    "split": _split,
    "cast": _cast,
    "converttotensor": _convert_to_tensor,
    "broadcastto": _broadcast_to,
    "oneslike": _ones_like,
    "zeroslike": _zeros_like,
}

CONVERTERS: dict[str, Converter] = dict.fromkeys(
    ("TFOpLambda", "SlicingOpLambda"), _tensorflow_operation
)
