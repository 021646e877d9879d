"""A tensor in a message: nested lists, or a map of its shape, type and little-endian bytes."""

import base64
import math
import reprlib
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_AXES = 8
_NUMPY_TYPES = "float32 float64 float16 int8 uint8 int16 uint16 int32 uint32 int64 uint64 bool"
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NUMPY_TYPES.split()}
with suppress(ModuleNotFoundError):  # the client that is installed alone leaves out its 24 MB
    import ml_dtypes

    DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)
_NAME_OF_DTYPE = {dtype: name for name, dtype in DTYPES.items()}  # `dtype.name` is slow
_FLOAT32, _INT64 = DTYPES["float32"], DTYPES["int64"]
_FLOAT64, _UINT64, _BOOL = DTYPES["float64"], DTYPES["uint64"], DTYPES["bool"]
_FEW = 1024  # numbers, which take less time to copy than to view as bytes
_PLAIN_KEYS = {"shape", "dtype", "data"}


class Quantized:  # no dataclass, which the encoders would write field by field
    """A uint8 or int8 array that stands for (values - shift) / scale."""

    def __init__(self, values: Array, scale: float, shift: float = 0.0) -> None:
        self.values = values
        self.scale = scale
        self.shift = shift
        self.shape = values.shape
        self.size = values.size


def decode(value: Any) -> Array | Quantized:
    """The tensor that a decoded message holds, or a ValueError that says what is wrong."""
    if type(value) is dict:
        return _from_map(value)
    if type(value) is list:
        return _from_lists(value)
    if isinstance(value, np.ndarray | Quantized):
        return value
    raise ValueError(
        f"expected nested lists or a map of shape, dtype and data, got {_brief(value)}"
    )


def decode_exactly(value: Any) -> Array | Quantized:
    """Like `decode`, but lists are not rounded, and booleans and lone numbers are tensors too."""
    if type(value) is list:
        return _exactly(*_flattened(value))
    if type(value) in (bool, int, float):
        return _exactly([], [value])
    return decode(value)


def from_bytes(shape: Sequence[int], dtype: np.dtype[Any], data: bytes, offset: int = 0) -> Array:
    if dtype is _BOOL:  # numpy and ONNX Runtime go wrong on a byte that is neither 0 nor 1
        return np.ndarray(shape, np.uint8, data, offset).astype(_BOOL)
    return np.ndarray(shape, dtype, data, offset)


def to_map(tensor: Array | Quantized) -> dict[str, Any]:
    if isinstance(tensor, Quantized):
        return to_map(tensor.values) | {"scale": tensor.scale, "shift": tensor.shift}
    return {"shape": tensor.shape, "dtype": _NAME_OF_DTYPE[tensor.dtype], "data": bytes_of(tensor)}


def bytes_of(array: Array) -> bytes | memoryview:
    """Those of a large array are a view of it."""
    return array.tobytes() if array.size <= _FEW else array.ravel().view(np.uint8).data


def to_listable(tensor: Array | Quantized) -> Any:
    """The same numbers in a form that the JSON encoder can write: nested lists, or one number."""
    array = tensor.values if isinstance(tensor, Quantized) else tensor
    listable = np.asarray(array, _FLOAT32 if array.dtype == DTYPES["bfloat16"] else None, "C")
    return listable if listable.ndim else listable.item()


def values_in(tensors: Iterable[Any]) -> int:
    """How many numbers the tensors among these objects hold, those in maps included.

    An empty axis counts as one, since JSON still writes a list for each entry of the others.
    """
    count = 0
    for each in tensors:
        if (kind := type(each)) is np.ndarray or kind is Quantized:
            count += each.size or _extent(each.shape)
        elif kind is dict:
            count += values_in(each.values())
    return count


def check_empty(shape: Sequence[int]) -> None:
    """No data bounds the other sizes of a tensor that has an empty axis."""
    if _extent(shape) >= 2**40:
        raise ValueError(f"the non-zero sizes of shape {list(shape)} must multiply to under 2^40")


def _extent(shape: Sequence[int]) -> int:
    return math.prod(filter(None, shape))


class _BriefRepr(reprlib.Repr):
    def repr_bytes(self, value: bytes, level: int) -> str:
        return self.repr_instance(value[: self.maxother], level)


def _brief(value: object) -> str:
    """`repr` would walk all of a value, however long or deep."""
    return _BriefRepr().repr(value)[:80]


def _flattened(items: list[Any]) -> tuple[list[int], list[Any]]:
    """The shape of nested lists, and their items in one list."""
    shape = [len(items)]
    while items and type(items[0]) is list:
        size = len(items[0])
        if len(items) == 1:
            items = items[0]
        elif set(map(type, items)) == {list} and set(map(len, items)) == {size}:
            items = reduce(iadd, items, [])
        else:
            raise ValueError(f"the lists at depth {len(shape) + 1} differ in length")
        shape.append(size)
        if len(shape) > MAX_AXES:
            raise ValueError(f"a tensor has at most {MAX_AXES} axes")
    return shape, items


def _from_lists(lists: list[Any]) -> Array:
    """int64 if all are integers, else float32."""
    shape, items = _flattened(lists)
    return _numbers(shape, items, (_INT64,), _FLOAT32)


def _exactly(shape: list[int], items: list[Any]) -> Array:
    if items and type(items[0]) is bool and set(map(type, items)) == {bool}:
        return np.ndarray(shape, _BOOL, bytes(items))
    return _numbers(shape, items, (_INT64, _UINT64), _FLOAT64)


def _numbers(
    shape: list[int], items: list[Any], integers: Sequence[np.dtype[Any]], floats: np.dtype[Any]
) -> Array:
    """In the first of the types that holds them all. numpy would also take text and null."""
    if items and type(items[0]) is not float:
        _refuse_booleans(items)
        for dtype in integers:
            code = "q" if dtype.kind == "i" else "Q"
            with suppress(struct.error):
                return np.ndarray(shape, dtype, _packed(code, items))
    try:
        data = _packed(floats.char, items)
    except struct.error, OverflowError:
        for item in items:
            if not isinstance(item, int | float):
                raise ValueError(f"expected numbers, got {_brief(item)}") from None
        raise ValueError(f"a value overflows {floats.name}") from None
    array = np.ndarray(shape, floats, data)
    # A boolean has become 0 or 1. Their two zero bytes are the quicker test of a small tensor.
    if b"\0\0" in data and (array == array.astype(bool)).any():
        _refuse_booleans(items)
    return array


def _packed(code: str, items: list[Any]) -> bytes:
    return struct.Struct(f"<{len(items)}{code}").pack(*items)  # `struct.pack` copies them twice


def _refuse_booleans(items: list[Any]) -> None:
    if bool in set(map(type, items)):
        raise ValueError("expected numbers, got true or false")


def _from_map(fields: dict[str, Any]) -> Array | Quantized:
    if fields.keys() != _PLAIN_KEYS:
        return _quantized(fields)
    shape, name, data = fields["shape"], fields["dtype"], fields["data"]
    if type(name) is not str or name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {_brief(name)}")
    if type(shape) is not list or len(shape) > MAX_AXES:
        raise ValueError(f"shape must be a list of at most {MAX_AXES} sizes, got {_brief(shape)}")
    for size in shape:
        if type(size) is not int or not 0 <= size < 2**31:
            raise ValueError(f"a size must be an integer from 0 to 2^31 - 1, got {_brief(size)}")
    if type(data) is str:
        try:
            data = base64.b64decode(data, validate=True)
        except ValueError as error:
            raise ValueError(f"data is not base64: {error}") from None
    elif type(data) is not bytes:
        raise ValueError(f"data must be bytes, or base64 in JSON, got {type(data).__name__}")
    dtype = DTYPES[name]
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{name} of shape {shape} takes {needed} bytes, but data has {len(data)}")
    if not needed:
        check_empty(shape)
    return from_bytes(shape, dtype, data)


def _quantized(fields: dict[str, Any]) -> Quantized:
    if fields.keys() - {"shift"} != _PLAIN_KEYS | {"scale"}:
        raise ValueError(
            "expected the keys shape, dtype and data, and perhaps scale and shift, "
            f"got {list(fields)!r:.120}"
        )
    values = _from_map({key: fields[key] for key in _PLAIN_KEYS})
    assert isinstance(values, np.ndarray)
    numbers = fields["scale"], fields.get("shift", 0.0)
    if not all(type(number) in (int, float) for number in numbers):
        raise ValueError(f"scale and shift must be numbers, got {_brief(numbers)}")
    return Quantized(values, *numbers)
