"""How arrays enter compiled code: as bare addresses.

numba's own unboxing takes longer than a small step, so the data pointer is read straight from the
array object, as numpy's `PyArray_DATA` does. So are the fields that say what an array holds.
"""

import ctypes
from functools import partial
from typing import Annotated, Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.structs import words_at
from rnncell.cpu.emit.vector import I32, I64, Emitter, Word

DATA_OFFSET = object.__basicsize__  # the pointer is an array's first field after the object header


class ArrayHead(ctypes.Structure):
    """numpy's `PyArrayObject`, from the type in its header on. Every extension module reads it."""

    _fields_ = (
        ("type", ctypes.c_void_p),
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


_C_CONTIGUOUS_AND_ALIGNED = 0x101


def check_data_offset(offset: int) -> None:
    """Refuse an interpreter on which the kernels would follow a wrong pointer."""
    probe = np.zeros((2, 3))
    head = ArrayHead.from_address(id(probe) + offset - ArrayHead.data.offset)
    found = (head.type, head.data, head.ndim, head.dtype, head.flags)
    expected = (id(np.ndarray), probe.ctypes.data, probe.ndim, id(probe.dtype), probe.flags.num)
    if found != expected or tuple(head.shape[: probe.ndim]) != probe.shape:
        raise ImportError(
            f"rnncell expects an array's data pointer at byte {offset} of the object, "
            f"but this Python with numpy {np.__version__} keeps it elsewhere"
        )


check_data_offset(DATA_OFFSET)


def _field(name: str, emit: Emitter, array: Word) -> Word:
    field = getattr(ArrayHead, name)
    address = array.pointer + (DATA_OFFSET - ArrayHead.data.offset + field.offset)
    value = address.read(I64 if field.size == 8 else I32)
    return Word(emit, emit.builder.zext(value, I64))


_type_of, _ndim_of, _shape_of, _dtype_of, _flags_of = (
    emitted(partial(_field, name)) for name in ("type", "ndim", "shape", "dtype", "flags")
)


@inlined
def is_like(given: int, form: int) -> bool:
    """Whether an object is None, or a contiguous array of the form's type and shape.

    Both are `Object`s, and the form is an array or None. The caller must hold the GIL.
    """
    if not given:
        return True
    if not form or _type_of(given) != _type_of(form):
        return False
    if _flags_of(given) & _C_CONTIGUOUS_AND_ALIGNED != _C_CONTIGUOUS_AND_ALIGNED:
        return False
    if _dtype_of(given) != _dtype_of(form) or _ndim_of(given) != _ndim_of(form):
        return False
    for axis in range(_ndim_of(form)):
        if words_at(_shape_of(given))[axis] != words_at(_shape_of(form))[axis]:
            return False
    return True


class _Object(types.Integer):
    """Any Python object, seen as its address. None is 0."""

    def __init__(self) -> None:
        super().__init__("python_object", bitwidth=64, signed=True)


def _unbox_object(_: Any, given: Any, context: Any) -> Any:
    builder = context.builder
    is_none = builder.icmp_unsigned("==", given, context.pyapi.borrow_none())
    return NativeValue(builder.select(is_none, I64(0), builder.ptrtoint(given, I64)))


register_model(_Object)(models.IntegerModel)
unbox(_Object)(_unbox_object)

Object = Annotated[int, _Object()]


class _Addresses(types.Integer):
    """A tuple of numpy arrays and Nones, seen as the address of their data pointers and zeros."""

    def __init__(self) -> None:
        super().__init__("addresses", bitwidth=64, signed=True)


def _unbox(_: Any, arrays: Any, context: Any) -> Any:
    builder = context.builder
    emit = Emitter(builder, TARGET)
    count = context.pyapi.tuple_size(arrays)
    addresses = builder.alloca(I64, size=count)
    with cgutils.for_range(builder, count) as loop:
        array = emit.call("PyTuple_GetItem", arrays.type, arrays, loop.index)
        place = builder.gep(addresses, [loop.index])
        builder.store(I64(0), place)
        with builder.if_then(builder.icmp_unsigned("!=", array, context.pyapi.borrow_none())):
            data = _field("data", emit, Word(emit, builder.ptrtoint(array, I64)))
            builder.store(data.value, place)
    return NativeValue(builder.ptrtoint(addresses, I64))


register_model(_Addresses)(models.IntegerModel)
unbox(_Addresses)(_unbox)

Addresses = Annotated[int, _Addresses()]

# For arrays that compiled code indexes. Python gives a contiguous array, or None.
Float32Pointer = Annotated[Any, types.CPointer(types.float32)]
Float64Pointer = Annotated[Any, types.CPointer(types.float64)]
Int64Pointer = Annotated[Any, types.CPointer(types.int64)]
