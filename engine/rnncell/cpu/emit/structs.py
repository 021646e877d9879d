"""Records that Python builds and compiled code reads through a pointer.

Every field is one 64-bit word: an integer or address (`int`, `bool`), a pointer to another
struct, or a pointer to an array of words (`list[int]`).
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any, dataclass_transform, get_origin, get_type_hints

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model, typeof_impl

WORD = ir.IntType(64)


@dataclass_transform(eq_default=False, kw_only_default=True)
class StructClass(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> "StructClass":
        made: Any = super().__new__(cls, name, bases, body)
        dataclass(eq=False, kw_only=True, repr=False)(made)
        return made  # type: ignore[no-any-return]


class Struct(metaclass=StructClass):
    pass


class StructPointer(types.Type):
    def __init__(self, name: str, fields: dict[str, types.Type]) -> None:
        super().__init__(name)
        self.fields = fields


@functools.cache
def numba_type(annotation: Any) -> types.Type:
    """The type under which compiled code sees a field or an argument."""
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]  # type: ignore[no-any-return]
    if isinstance(annotation, StructClass):
        fields = {name: numba_type(hint) for name, hint in get_type_hints(annotation).items()}
        return StructPointer(annotation.__name__, fields)
    return types.CPointer(types.int64) if get_origin(annotation) is list else types.int64


@register_model(StructPointer)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: StructPointer) -> None:
        super().__init__(manager, struct, WORD)  # type: ignore[no-untyped-call]


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructPointer

    def generic_resolve(self, struct: StructPointer, name: str) -> Any:  # type: ignore[override]
        return struct.fields.get(name)


def _field(context: Any, builder: Any, struct: StructPointer, address: Any, name: str) -> Any:
    pointer = context.get_value_type(struct.fields[name]).as_pointer()
    return builder.gep(builder.inttoptr(address, pointer), [WORD(list(struct.fields).index(name))])


def _get(context: Any, builder: Any, struct: StructPointer, address: Any, name: str) -> Any:
    return builder.load(_field(context, builder, struct, address, name))


def _set(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, given = signature.args
    value = context.cast(builder, args[1], given, struct.fields[name])
    builder.store(value, _field(context, builder, struct, args[0], name))


lower_getattr_generic(StructPointer)(_get)
lower_setattr_generic(StructPointer)(_set)


@typeof_impl.register(StructClass)
def _typeof(struct: StructClass, _: Any) -> types.Type:
    return types.TypeRef(numba_type(struct))
