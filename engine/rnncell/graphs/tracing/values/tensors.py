"""A tensor of the graph: an array if it is known while tracing, and otherwise slots.

The same code serves both, so constant folding is nothing but tracing with known operands.

Slots hold float32. Float16 is widened to that throughout, and float64 is refused at run time.
Truth values are 1 and 0. Integers are exact below 2**24, and the program checks that they stay so.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
import onnx
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import external_data_helper, helper, numpy_helper

from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.values.context import Check, current
from rnncell.graphs.tracing.values.folding import in_numpy

Array = NDArray[Any]
Axes = int | Sequence[int]

LARGEST_INTEGER = 2**24 - 1  # any larger one is still larger after rounding to float32
_KNOWN_ONLY = {np.dtype(np.float64), np.dtype(ml_dtypes.bfloat16)}  # too unlike float32
_COMPARISONS = {"less", "less_equal", "equal"}
_ORDERING = _COMPARISONS | {"maximum", "minimum"}  # a rounded operand still orders rightly
_INTEGER_FUNCTIONS = _ORDERING | {"add", "subtract", "multiply", "abs", "where"}


class GraphTensor:
    __array_ufunc__ = None  # numpy must not take it for an operand

    def __init__(self, data: Array | SlotTensor, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self.shape: tuple[int, ...] = data.shape
        self.ndim: int = data.ndim
        self.size: int = data.size
        self.data = data if self.size else np.zeros(self.shape, dtype)  # an empty one is known
        self.is_constant = not isinstance(self.data, SlotTensor)
        if not self.is_constant:
            check_slots_hold(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    def known(self, what: str = "a tensor") -> Array:
        if isinstance(self.data, SlotTensor):
            raise NotTraceable(f"{what} is known only when the graph runs")
        return self.data

    def exact(self) -> Array | SlotTensor:
        """The data, for the builder. Its integers must survive float32."""
        if self.is_constant and self.is_integer and self.size:
            values = self.known()
            if max(int(values.max()), -int(values.min())) > LARGEST_INTEGER:
                raise NotTraceable(f"slots cannot hold its integers, past {LARGEST_INTEGER:,}")
        return self.data

    def allocate(self, shape: Sequence[int]) -> None:
        """Pay for a tensor like this one."""
        current().allowance.allocate(shape, is_constant=self.is_constant)
        if isinstance(self.data, SlotTensor):
            self.data.builder.check_size(shape)

    def moved(self, function: Callable[[Array], Any]) -> GraphTensor:
        """`function` rearranges or drops elements. If it adds any, `allocate` them first."""
        if isinstance(self.data, SlotTensor):
            return GraphTensor(self.data.builder.move(function, self.data), self.dtype)
        return GraphTensor(np.asarray(function(self.data)), self.dtype)

    def reshape(self, *shape: int) -> GraphTensor:
        self.allocate(self.shape)  # it may copy
        return self.moved(lambda elements: elements.reshape(shape))

    def transpose(self, *axes: int) -> GraphTensor:
        return self.moved(lambda elements: elements.transpose(axes))

    def moveaxis(self, source: Axes, destination: Axes) -> GraphTensor:
        return self.moved(lambda elements: np.moveaxis(elements, source, destination))

    @property
    def mT(self) -> GraphTensor:
        return self.moved(lambda elements: elements.mT)

    def broadcast_to(self, shape: Sequence[int]) -> GraphTensor:
        self.allocate(shape)
        return self.moved(lambda elements: np.broadcast_to(elements, shape))

    def take(self, indices: Array, axis: int) -> GraphTensor:
        axis = normalize_axis_index(axis, self.ndim)
        self.allocate([*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :]])
        return self.moved(lambda elements: elements[(slice(None),) * axis + (indices,)])

    def along(self, axis: int, index: int | slice) -> GraphTensor:
        return self[(slice(None),) * normalize_axis_index(axis, self.ndim) + (index,)]

    def __getitem__(self, index: Any) -> GraphTensor:
        """For numbers, slices and new axes. `take` is for arrays."""
        return self.moved(lambda elements: elements[index])

    def __bool__(self) -> NoReturn:
        raise AssertionError("a tensor has no truth value while tracing")

    def __add__(self, other: Operand) -> GraphTensor:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> GraphTensor:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> GraphTensor:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> GraphTensor:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> GraphTensor:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> GraphTensor:
        return apply("divide", other, self)

    def __neg__(self) -> GraphTensor:
        return self * -1

    def __abs__(self) -> GraphTensor:
        return apply("abs", self)

    def __lt__(self, other: Operand) -> GraphTensor:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> GraphTensor:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> GraphTensor:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> GraphTensor:
        return apply("less_equal", other, self)

    def equals(self, other: Operand) -> GraphTensor:
        return apply("equal", self, other)

    def __and__(self, other: GraphTensor) -> GraphTensor:
        return apply("minimum", self, other)

    def __or__(self, other: GraphTensor) -> GraphTensor:
        return apply("maximum", self, other)

    def __invert__(self) -> GraphTensor:
        return self.equals(0)


Operand = GraphTensor | float  # a number takes the type of the tensors beside it


def check_slots_hold(dtype: np.dtype[Any]) -> None:
    if dtype in _KNOWN_ONLY:
        raise NotTraceable(f"it computes in {dtype}, and slots hold float32")


def dtype_of(element_type: int) -> np.dtype[Any]:
    """The type in which tensors of one of ONNX's types are traced."""
    if element_type not in helper.get_all_tensor_dtypes():
        raise NotTraceable(f"the element type {element_type} is unknown")
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    is_plain = dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
    if not is_plain and dtype not in _KNOWN_ONLY:
        raise NotTraceable(f"slots cannot hold {onnx.TensorProto.DataType.Name(element_type)}")
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def constant(values: ArrayLike | None, dtype: DTypeLike) -> GraphTensor:
    return GraphTensor(np.asarray(values, dtype), dtype)


def stored(tensor: onnx.TensorProto) -> GraphTensor:
    """A tensor from the file."""
    if external_data_helper.uses_external_data(tensor):
        raise NotTraceable(f"the data of {tensor.name!r:.200} is in another file")
    dtype = dtype_of(tensor.data_type)
    current().allowance.allocate(tensor.dims, is_constant=True)
    try:
        values = numpy_helper.to_array(tensor)
    except ValueError:
        raise NotTraceable(f"the data of {tensor.name!r:.200} does not fit its shape") from None
    return constant(values, dtype)


def positions(count: int) -> GraphTensor:
    """0, 1, ... up to `count`."""
    current().allowance.allocate([count], is_constant=True)
    return constant(np.arange(count), np.int64)


def as_tensors(operands: Sequence[Operand]) -> tuple[list[GraphTensor], np.dtype[Any]]:
    """The operands, and the type that they share."""
    types = {each.dtype for each in operands if isinstance(each, GraphTensor)} or {
        np.dtype(np.float32)
    }
    dtype = types.pop() if len(types) == 1 else np.result_type(*types)
    if dtype.kind != "f" and any(isinstance(each, float) and each % 1 for each in operands):
        raise NotTraceable(f"it is not compiled for {dtype}")
    return [
        each if isinstance(each, GraphTensor) else constant(each, dtype) for each in operands
    ], dtype


def begin_operation(shape: Iterable[int], operands: Iterable[GraphTensor]) -> bool:
    """Pay for an operation on this many elements, and say whether it can be done now."""
    sizes = list(shape)
    is_constant = 0 in sizes or all(each.is_constant for each in operands)
    current().allowance.step()
    current().allowance.allocate(sizes, is_constant=is_constant)
    return is_constant


def apply(function: str, *operands: Operand) -> GraphTensor:
    """One of the builder's element-wise functions, other than `where`."""
    tensors, dtype = as_tensors(operands)
    result_type = np.dtype(bool) if function in _COMPARISONS else dtype
    shape = np.broadcast_shapes(*(each.shape for each in tensors))
    if dtype.kind != "f" and function not in _INTEGER_FUNCTIONS:
        raise NotTraceable(f"it is not compiled for {dtype}")
    if begin_operation(shape, tensors):
        if 0 in shape:
            return constant(np.zeros(shape), result_type)
        values = np.asarray(in_numpy(function)(*(each.known() for each in tensors)))
        return GraphTensor(values.astype(result_type, copy=False), result_type)
    data = [each.data if function in _ORDERING else each.exact() for each in tensors]
    return computed(current().builder.apply(function, *data), result_type)


def computed(slots: SlotTensor, dtype: DTypeLike) -> GraphTensor:
    """New values in slots. If they are integers, the program checks that they are exact."""
    result = GraphTensor(slots, dtype)
    if result.is_integer and result.size:
        info = np.iinfo(result.dtype.name)
        low = max(info.min, -LARGEST_INTEGER)
        high = min(info.max, LARGEST_INTEGER)
        tracing = current()
        check = Check(f"an integer is outside {low:,} to {high:,}", is_bad_input=False)
        conditions = tracing.conditions.setdefault(check, [])
        conditions.append(tracing.builder.apply("less_equal", low, slots))
        conditions.append(tracing.builder.apply("less_equal", slots, high))
    return result


def moved_together(
    function: Callable[..., Any], tensors: Sequence[GraphTensor], shape: Iterable[int]
) -> GraphTensor:
    """`function` takes elements from all of the tensors, and gives a tensor of this size."""
    _, dtype = as_tensors(tensors)
    if begin_operation(shape, tensors) and all(each.is_constant for each in tensors):
        return constant(function(*(each.known() for each in tensors)), dtype)
    return GraphTensor(current().builder.move(function, *(each.exact() for each in tensors)), dtype)


def concatenate(parts: Sequence[GraphTensor], axis: int) -> GraphTensor:
    size = sum(part.size for part in parts)
    return moved_together(lambda *arrays: np.concatenate(arrays, axis), parts, [size])


def stack(parts: Sequence[GraphTensor], axis: int) -> GraphTensor:
    size = sum(part.size for part in parts)
    return moved_together(lambda *arrays: np.stack(arrays, axis), parts, [size])


def pad(x: GraphTensor, axis: int, before: int, after: int, fill: Operand = 0) -> GraphTensor:
    if not before and not after:
        return x
    (_, filler), _ = as_tensors([x, fill])
    shape = list(x.shape)
    shape[axis] += before + after

    def padded(elements: Array, value: Array) -> Array:
        result = np.full(shape, value)
        result.swapaxes(axis, 0)[before : before + x.shape[axis]] = elements.swapaxes(axis, 0)
        return result

    return moved_together(padded, [x, filler], shape)
