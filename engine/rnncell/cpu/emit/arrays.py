"""How arrays enter compiled code: as bare addresses.

numba's own unboxing takes longer than a small step, so the data pointer is read straight from the
array object, as numpy's `PyArray_DATA` does.
"""

import ctypes
from typing import Annotated, Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.vector import I64, Emitter, Word

DATA_OFFSET = object.__basicsize__  # the pointer is an array's first field after the object header


def check_data_offset(offset: int) -> None:
    """Refuse an interpreter on which the kernels would follow a wrong pointer."""
    probe = np.zeros(1)
    if ctypes.c_void_p.from_address(id(probe) + offset).value != probe.ctypes.data:
        raise ImportError(
            f"rnncell expects an array's data pointer at byte {offset} of the object, "
            f"but this Python with numpy {np.__version__} keeps it elsewhere"
        )


check_data_offset(DATA_OFFSET)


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
            data = Word(emit, builder.ptrtoint(array, I64)).pointer + DATA_OFFSET
            builder.store(data.word().value, place)
    return NativeValue(builder.ptrtoint(addresses, I64))


register_model(_Addresses)(models.IntegerModel)
unbox(_Addresses)(_unbox)

Addresses = Annotated[int, _Addresses()]

# For arrays that compiled code indexes. Python gives a contiguous array, or None.
Float32Pointer = Annotated[Any, types.CPointer(types.float32)]
Float64Pointer = Annotated[Any, types.CPointer(types.float64)]
Int64Pointer = Annotated[Any, types.CPointer(types.int64)]
