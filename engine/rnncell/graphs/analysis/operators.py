"""What each operator's sizes depend on, and what it costs."""

import math
from collections.abc import Sequence

import onnx
from onnx import helper

from rnncell.graphs.analysis.structure import RECURRENT_OPERATORS, operator

Shape = tuple[int, ...]

RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
# Exporters compute shapes with these.
SHAPE_ARITHMETIC = {
    *("Identity", "Cast", "CastLike", "Gather", "Slice", "Concat", "Split", "ScatterND"),
    *("Squeeze", "Unsqueeze", "Reshape", "Flatten", "Transpose", "Expand", "Tile", "Pad"),
    *("ConstantOfShape", "Range", "Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Sign", "Sqrt"),
    *("Floor", "Ceil", "Round", "Min", "Max", "Clip", "ReduceProd", "ReduceSum", "ReduceMin"),
    *("ReduceMax", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And"),
    *("Or", "Where"),
}
# ONNX Runtime's own operators: the standard one whose results have the same shapes, and how many
# of the inputs it takes.
_STAND_INS = {
    "com.microsoft.DynamicQuantizeLSTM": ("LSTM", 1),
    "com.microsoft.FusedConv": ("Conv", 3),
    "com.microsoft.FusedGemm": ("Gemm", 3),
    "com.microsoft.Gelu": ("Identity", 1),
    "com.microsoft.BiasGelu": ("Identity", 1),
    "com.microsoft.FastGelu": ("Identity", 1),
    "com.microsoft.QuickGelu": ("Identity", 1),
}
_SECOND = slice(1, 2)
_ALL_BUT_FIRST = slice(1, None)
_ALL = slice(None)
# The inputs whose values decide the shapes of the results.
_SIZING_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Split", "Pad"), _SECOND),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Compress", "CenterCropPad", "AffineGrid"), _SECOND),
    **dict.fromkeys(("Slice", "Resize", "Upsample", "DFT", "Col2Im"), _ALL_BUT_FIRST),
    **dict.fromkeys(("ConstantOfShape", "Range", "MelWeightMatrix"), _ALL),
    **dict.fromkeys(("HannWindow", "HammingWindow", "BlackmanWindow"), _ALL),
    "STFT": slice(1, None, 2),
    "MaxUnpool": slice(2, 3),
}
_UNSIZED = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "ImageDecoder", "DeformConv"}
_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul")
_CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv", "ConvTranspose")


def standard_form(node: onnx.NodeProto) -> onnx.NodeProto:
    """The node, or a standard one whose results have the same shapes."""
    if operator(node) not in _STAND_INS:
        return node
    op, input_count = _STAND_INS[operator(node)]
    inputs = list(node.input[:input_count])
    if op == "LSTM":  # its shapes follow from X alone, which stands in for the weights too
        inputs *= 3
    stand_in = helper.make_node(op, inputs, node.output, node.name)
    known = onnx.defs.get_schema(op).attributes
    stand_in.attribute.extend(each for each in node.attribute if each.name in known)
    return stand_in


def is_understood(node: onnx.NodeProto) -> bool:
    """Whether its results are tensors whose shapes follow from shapes and `sizing_inputs`."""
    op = operator(node)
    if op in _UNSIZED or op.startswith("Optional"):
        return False
    if "Sequence" in op and op != "ReverseSequence":
        return False
    return op in _STAND_INS or onnx.defs.has(op)


def sizing_inputs(node: onnx.NodeProto) -> Sequence[str]:
    op = operator(node)
    if op.startswith("Reduce"):
        return list(node.input[_SECOND])
    return list(node.input[_SIZING_INPUTS.get(op, slice(0))])


def work_and_scratch(
    node: onnx.NodeProto, inputs: Sequence[Shape], outputs: Sequence[Shape]
) -> tuple[int, int]:
    """Multiply-adds beyond one for each element, and the elements of ONNX Runtime's buffers.

    The shapes are those of the inputs and outputs that are present.
    """
    op = _STAND_INS.get(operator(node), (operator(node),))[0]
    attributes = {each.name: each for each in node.attribute}
    first = math.prod(inputs[0]) if inputs else 0
    result = math.prod(outputs[0]) if outputs else 0
    if op in _PRODUCTS:
        return result * math.prod(inputs[0][-1:]), 0
    if op == "Gemm":
        return first * outputs[0][-1], 0
    if op in _CONVOLUTIONS:
        kernel = inputs[3 if op == "QLinearConv" else 1]
        dense_side = inputs[0] if op == "ConvTranspose" else outputs[0]
        window = math.prod(kernel[1:])
        return math.prod(dense_side) * window, math.prod(dense_side[2:]) * window
    if op in RECURRENT_OPERATORS:
        frames = math.prod(inputs[0][:2])
        gates = max(inputs[2][1:])
        weights = math.prod(inputs[1]) + math.prod(inputs[2])
        return frames * weights, inputs[2][0] * (2 * frames * gates + first) + weights
    if "kernel_shape" in attributes:  # pooling
        return result * math.prod(attributes["kernel_shape"].ints), 0
    if op == "Einsum":
        return _einsum_work(attributes["equation"].s.decode(), inputs), 2 * sum(
            map(math.prod, inputs)
        )
    if op in ("DFT", "STFT"):
        return 16 * result * result.bit_length(), 8 * result
    if op == "Attention":
        scores = math.prod(inputs[0][:-1]) * sum(math.prod(each[-2:-1]) for each in inputs[1:])
        return 2 * scores * inputs[0][-1], scores * inputs[0][-1]
    if op == "Det":
        return first * inputs[0][-1], first
    if op == "LRN":
        return first * attributes["size"].i, 2 * first
    return 0, 0


def _einsum_work(equation: str, shapes: Sequence[Shape]) -> int:
    """One multiply-add for each combination of the indices."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, shapes, strict=False):
        before, _, after = term.partition("...")
        unnamed = len(shape) - len(before) - len(after)
        indices: list[str | int] = [*before, *range(-unnamed, 0), *after]
        for index, size in zip(indices, shape, strict=False):
            sizes[index] = max(size, sizes.get(index, 0))
    return math.prod(sizes.values())
