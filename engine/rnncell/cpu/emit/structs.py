"""Records that Python builds and compiled code reads.

A `Struct` lies in memory, and is reached through a pointer. Each of its fields is one 64-bit word:
an integer or address (`int`, `bool`, `Atomic`), a pointer to another struct, or a pointer to an
array (`list`).

A `NamedTuple` of words is a value. As an argument it costs what its separate words would, and in a
`list` the tuples lie one after another.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import (
    Annotated,
    Any,
    Protocol,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model, typeof_impl
from numpy.typing import NDArray

from rnncell.cpu.emit.vector import I64

# A field that threads share. Reading it acquires, and writing it releases.
Atomic = Annotated[int, types.int64]


@dataclass_transform(eq_default=False, kw_only_default=True)
class StructClass(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> StructClass:
        made: Any = super().__new__(cls, name, bases, body)
        dataclass(eq=False, kw_only=True, repr=False)(made)
        return made  # type: ignore[no-any-return]


class Struct(metaclass=StructClass):
    pass


def view[S: Struct](struct: type[S], memory: NDArray[np.uint8]) -> S:
    """The struct at the start of this memory, for Python to read and write."""
    record = np.dtype([(field.name, np.int64) for field in fields(struct)])
    return cast(S, memory[: record.itemsize].view(record, np.recarray)[0])


class StructPointer(types.Type):
    def __init__(self, struct: StructClass) -> None:
        super().__init__(struct.__name__)
        hints = get_type_hints(struct, include_extras=True)
        self.fields = {name: numba_type(hint) for name, hint in hints.items()}
        self.atomic = {name for name, hint in hints.items() if hint == Atomic}


@functools.cache
def numba_type(annotation: Any) -> types.Type:
    """The type under which compiled code sees a field or an argument."""
    origin = get_origin(annotation) or annotation
    if origin is Annotated:
        return annotation.__metadata__[0]  # type: ignore[no-any-return]
    if origin is list:
        return types.CPointer(numba_type(get_args(annotation)[0]))
    if isinstance(origin, StructClass):
        return StructPointer(origin)
    if isinstance(origin, type) and issubclass(origin, tuple):
        members = [numba_type(hint) for hint in get_type_hints(origin).values()]
        return types.BaseTuple.from_types(members, origin)  # type: ignore[no-any-return]
    return types.int64


@register_model(StructPointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: StructPointer) -> None:
        super().__init__(manager, struct, I64)  # type: ignore[no-untyped-call]


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, struct: StructPointer, name: str) -> Any:  # type: ignore[override]
        return struct.fields.get(name)


@typeof_impl.register(StructClass)
def _typeof(struct: StructClass, _: Any) -> types.Type:
    return types.TypeRef(numba_type(struct))


def _field(context: Any, builder: Any, struct: StructPointer, address: Any, name: str) -> Any:
    pointer = context.get_value_type(struct.fields[name]).as_pointer()
    index = list(struct.fields).index(name)
    return builder.gep(builder.inttoptr(address, pointer), [I64(index)])


def _get(context: Any, builder: Any, struct: StructPointer, address: Any, name: str) -> Any:
    field = _field(context, builder, struct, address, name)
    if name in struct.atomic:
        return builder.load_atomic(field, "acquire", 8)
    return builder.load(field)


def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, given = signature.args
    field = _field(context, builder, struct, args[0], name)
    value = context.cast(builder, args[1], given, struct.fields[name])
    if name in struct.atomic:
        builder.store_atomic(value, field, "release", 8)
    else:
        builder.store(value, field)


lower_getattr_generic(StructPointer)(_get)
lower_setattr_generic(StructPointer)(_set)


def _compare_and_swap(_: Any, struct: Any, name: Any, expected: Any, value: Any) -> Any:
    """Store the value in an atomic field if it holds the expected one. True if it did."""
    if not isinstance(name, types.StringLiteral) or name.literal_value not in struct.atomic:
        return None

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        field = _field(context, builder, struct, values[0], name.literal_value)
        return builder.extract_value(builder.cmpxchg(field, values[2], values[3], "seq_cst"), 1)

    return types.boolean(struct, name, types.int64, types.int64), lower


def _struct_at(_: Any, struct: Any, address: Any) -> Any:
    def lower(_: Any, __: Any, ___: Any, values: Any) -> Any:
        return values[1]

    return struct.instance_type(struct, types.int64), lower


def _address_of(_: Any, pointer: Any) -> Any:
    """Of a struct or a list."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        is_list = isinstance(pointer, types.CPointer)
        return builder.ptrtoint(values[0], I64) if is_list else values[0]

    return types.int64(pointer), lower


def _as_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[-1], context.get_value_type(signature.return_type))


def _words_at(_: Any, address: Any) -> Any:
    return types.CPointer(types.int64)(types.int64), _as_pointer


def _tuples_at(_: Any, kind: Any, address: Any) -> Any:
    return types.CPointer(numba_type(kind.instance_class))(kind, types.int64), _as_pointer


def _count_of(_: Any, array: Any) -> Any:
    """The length of a list that Python laid out. It is kept in the word before the members."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        words = builder.bitcast(values[0], I64.as_pointer())
        return builder.load(builder.gep(words, [I64(-1)]))

    return types.int64(array), lower


class _StructAt(Protocol):
    def __call__[S: Struct](self, struct: type[S], address: int, /) -> S: ...


class _TuplesAt(Protocol):
    def __call__[T](self, kind: type[T], address: int, /) -> list[T]: ...


# For compiled code only.
struct_at = cast(_StructAt, intrinsic(_struct_at))
tuples_at = cast(_TuplesAt, intrinsic(_tuples_at))
words_at = cast(Callable[[int], list[int]], intrinsic(_words_at))
address_of = cast(Callable[[Struct | list[Any]], int], intrinsic(_address_of))
count_of = cast(Callable[[list[Any]], int], intrinsic(_count_of))
compare_and_swap = cast(
    Callable[[Struct, str, int, int], bool], intrinsic(prefer_literal=True)(_compare_and_swap)
)
