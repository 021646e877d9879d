"""How arrays enter compiled code: as bare addresses."""

from typing import Annotated, Any

from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from rnncell.cpu.emit.vector import I64, Emitter, Word
from rnncell.cpu.targets import TARGET


class _Addresses(types.Integer):
    """A tuple of numpy arrays and Nones, seen as the address of their data pointers and zeros."""

    def __init__(self) -> None:
        super().__init__("addresses", bitwidth=64, signed=True)


def _unbox(_: Any, arrays: Any, c: Any) -> Any:
    # numba's own unboxing takes longer than a small step. This is numpy's PyArray_DATA.
    builder, count = c.builder, c.pyapi.tuple_size(arrays)
    emit, addresses = Emitter(builder, TARGET), builder.alloca(I64, size=count)
    with cgutils.for_range(builder, count) as loop:
        array = emit.call("PyTuple_GetItem", arrays.type, arrays, loop.index)
        slot = builder.gep(addresses, [loop.index])
        builder.store(I64(0), slot)
        with builder.if_then(builder.icmp_unsigned("!=", array, c.pyapi.borrow_none())):
            data = Word(emit, builder.ptrtoint(array, I64)).pointer + object.__basicsize__
            builder.store(data.word().value, slot)
    return NativeValue(builder.ptrtoint(addresses, I64))


register_model(_Addresses)(models.IntegerModel)
unbox(_Addresses)(_unbox)

Addresses = Annotated[int, _Addresses()]
