"""How large a node's result would be, told before it is computed.

Only the operators named here are ever evaluated. ONNX's own shape inference cannot take this job:
it rejects the tracer's integers where the graph has floats.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from rnncell.importers.source import Array

_BROADCASTING = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Sum", "Mean", "Clip", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"),
}
# These give no more elements than their largest input has.
_NOT_GROWING = {
    *("Constant", "Identity", "Shape", "Size", "Cast", "CastLike", "Dropout", "EyeLike", "Trilu"),
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "TopK"),
    *("GatherElements", "ScatterElements", "ScatterND", "CumSum", "ArgMax", "ArgMin"),
    *("Neg", "Abs", "Sign", "Not", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf"),
    *("Floor", "Ceil", "Round", "Relu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Softplus"),
    *("Softmax", "LogSoftmax", "LpNormalization", "QuantizeLinear", "DequantizeLinear"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax", "ReduceSumSquare"),
    *("ReduceL1", "ReduceL2"),
}
_GROWING = {
    *("ConstantOfShape", "Range", "Expand", "Tile", "Concat", "Pad", "Gather", "GatherND"),
    *("MatMul", "Gemm"),
}
EVALUATED = _BROADCASTING | _NOT_GROWING | _GROWING


def result_size(op: str, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> int:
    """An upper bound on the elements of any one result. `inputs` are those that are present."""
    shapes = [each.shape for each in inputs]
    if op in _BROADCASTING:
        return _count(np.broadcast_shapes(*shapes))
    match op:
        case "ConstantOfShape":
            return _count(inputs[0].tolist())
        case "Range":
            start, limit, step = (float(each.item()) for each in inputs)
            return math.ceil(abs((limit - start) / (step or 1)))
        case "Expand":
            return _broadcast_count(shapes[0], inputs[1].tolist())
        case "Tile":
            return _count(shapes[0]) * _count(inputs[1].tolist())
        case "Concat":
            return sum(map(_count, shapes))
        case "Pad":
            return _padded_count(inputs, attributes)
        case "Gather":
            axis_size = max(shapes[0][attributes.get("axis", 0)], 1)
            return _count(shapes[0]) // axis_size * _count(shapes[1])
        case "GatherND":
            *lookups, depth = shapes[1]
            return _count(lookups) * _count(shapes[0][attributes.get("batch_dims", 0) + depth :])
        case "MatMul":
            left, right = shapes
            stacks = _broadcast_count(left[:-2], right[:-2])
            return stacks * _count(left[-2:-1]) * _count(right[-1:] if len(right) > 1 else ())
        case "Gemm":
            rows = shapes[0][1 if attributes.get("transA") else 0]
            columns = shapes[1][0 if attributes.get("transB") else 1]
            return _broadcast_count((rows, columns), shapes[2] if len(shapes) > 2 else ())
    return max(map(_count, shapes), default=1)


def _count(shape: Sequence[int]) -> int:
    """An empty axis counts as 1, since a reduction over it makes it that."""
    return math.prod(max(int(size), 1) for size in shape)


def _broadcast_count(one: Sequence[int], other: Sequence[int]) -> int:
    """In Python's integers, as numpy's would overflow."""
    pairs = zip_longest(reversed(one), reversed(other), fillvalue=1)
    return _count([max(pair) for pair in pairs])


def _padded_count(inputs: Sequence[Array], attributes: Mapping[str, Any]) -> int:
    shape = list(inputs[0].shape)
    pads = attributes.get("pads") or inputs[1].tolist()
    before = pads[: len(pads) // 2]
    after = pads[len(pads) // 2 :]
    names_axes = len(inputs) > 2 and inputs[-1].ndim == 1 and inputs[-1].dtype.kind == "i"
    axes = inputs[-1].tolist() if names_axes else range(len(shape))
    for axis, first, last in zip(axes, before, after, strict=False):
        shape[axis] += max(first, 0) + max(last, 0)
    return _count(shape)
