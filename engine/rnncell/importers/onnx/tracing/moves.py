"""Checks on the nodes that compute nothing: those that move elements, or work out sizes.

The tracer tries two sizes only. These checks refuse what could act differently at a third.
"""

from onnx import TensorProto

from rnncell.errors import ModelFileError
from rnncell.importers.onnx.graph import is_integer
from rnncell.importers.onnx.tracing.call import NodeCall
from rnncell.importers.source import Arrays

# These take a part of their first input.
CUTS = {"Slice", "Split", "Gather", "GatherElements", "GatherND"}
# These move the elements of their first input (Concat: of all) and change none.
MOVES = CUTS | {
    *("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Tile", "Concat"),
}
# What exporters do with sizes and lengths. Min, Less and their kin are left out on purpose.
SIZE_ARITHMETIC = MOVES | {
    *("Cast", "CastLike", "Add", "Sub", "Mul", "Div", "ReduceProd", "Equal", "Not", "Where"),
    *("ConstantOfShape", "Range", "TopK", "ScatterElements", "ScatterND", "Shape", "Size"),
}
TAKES_A_PART = "it takes some of the steps or rows, and of a short input none"
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TO_THE_END = 10**6  # a slice's bound from here up means "all"


def move_operands(call: NodeCall) -> Arrays:
    """Tags for what is moved, and constants for the inputs that say how."""
    operands = {}
    for index, name in enumerate(call.node.inputs):
        if name:
            is_moved = index == 0 or call.node.op == "Concat"
            operands[name] = call.tags(index) if is_moved else call.constant(index)
    return operands


def check_slice(call: NodeCall) -> None:
    """A bound or a stride past the end of an axis would cut a longer input in another way."""
    # Before opset 10 these are attributes.
    starts = call.attribute("starts") or call.constant(1)
    ends = call.attribute("ends") or call.constant(2)
    axes = call.attribute("axes") or call.optional(3)
    strides = call.optional(4)
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = index if axes is None else axes[index]
        stride = 1 if strides is None else strides[index]
        for number in (int(start), int(end), int(stride)):
            if call.tags().shape[axis] < abs(number) < _TO_THE_END:
                raise ModelFileError(f"it cuts its input at {number}, and a cell takes all of it")


def check_split(call: NodeCall) -> None:
    """Parts of stated sizes fit only one length of the axis."""
    sizes = call.attribute("split") or call.optional(1)  # an attribute before opset 13
    if sizes is not None and sum(sizes) != call.tags().shape[call.attribute("axis", 0)]:
        raise ModelFileError(TAKES_A_PART)


def check_lookup(call: NodeCall, is_from_file: bool) -> None:
    """Where the input's size says what is cut from a table, other sizes reach other entries."""
    table = call.constant(0)
    holds_sizes = not is_from_file and table.dtype.kind in "iu"
    is_uniform = (table == table.ravel()[:1]).all()
    if not holds_sizes and not is_uniform:
        raise ModelFileError("what it takes of a constant depends on the size of the input")


def casts_x_to_ids(call: NodeCall) -> bool:
    """A Cast may give floats anywhere, and integers where there are ids: at x, or after argmax."""
    if call.attribute("to") in _FLOATS:
        return False
    chain = call.tracker.chain
    is_at_x = not chain.before and not chain.parts
    holds_ids = is_at_x or chain.ends_in("argmax")
    if not is_integer(call.attribute("to")) or not holds_ids:
        raise ModelFileError("a cell computes in floating point")
    return is_at_x
