"""What the loops need beyond numba's Python: calls by address, casts, and emitted vector code."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.emit.vector import I64, Emitter, Word
from rnncell.cpu.targets import TARGET

S = TypeVar("S", bound=Struct)
Template = Callable[..., Word | None]

_templates: dict[str, Template] = {}


def template(name: str, emit: Template) -> str:
    """Register `emit(emitter, *words)`, which compiled code expands with `expand(name, ...)`.

    For kernels that are closures: one over an `emitted` function would miss the disk cache.
    """
    _templates[name] = emit
    return name


def _words(builder: Any, kinds: Any, packed: Any) -> list[Any]:
    words = []
    for kind, value in zip(kinds, cgutils.unpack_tuple(builder, packed), strict=True):
        if isinstance(kind, types.CPointer):
            value = builder.ptrtoint(value, I64)
        elif isinstance(kind, types.Boolean):
            value = builder.zext(value, I64)
        words.append(value)
    return words


def _lowering(emit: Template) -> Callable[..., Any]:
    """Lowers an intrinsic whose last parameter gathers the template's words."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(builder, TARGET)
        words = _words(builder, signature.args[-1], values[-1])
        result = emit(emitter, *(Word(emitter, word) for word in words))
        return I64(0) if result is None else result.value

    return lower


def emitted(emit: Template) -> Callable[..., int]:
    """Make `emit(emitter, *words)` a function of integers for compiled code to call."""

    def typer(_: Any, *args: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(args)), _lowering(emit)

    return cast(Callable[..., int], intrinsic(typer))


def _expand(_: Any, name: Any, *args: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    signature = types.int64(name, types.StarArgTuple.from_types(args))
    return signature, _lowering(_templates[name.literal_value])


@emitted
def call(emit: Emitter, address: Word, *words: Word) -> None:
    """Call the `Kernel` at an address."""
    builder, convention = emit.builder, cpu_target.target_context.call_conv
    arguments = (types.int64,) * len(words)
    function = convention.get_function_type(types.none, arguments)
    callee = builder.inttoptr(address.value, function.as_pointer())
    unread = [cgutils.alloca_once(builder, kind.pointee) for kind in function.args[:2]]
    builder.call(callee, [*unread, *(word.value for word in words)])  # a result and an exception


def _struct_at(_: Any, struct: Any, address: Any) -> Any:
    return struct.instance_type(struct, types.int64), lambda c, b, s, values: values[1]


def _words_at(_: Any, address: Any) -> Any:
    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), lower


class _StructAt(Protocol):
    def __call__(self, struct: type[S], address: int, /) -> S: ...


expand = cast(Callable[..., int], intrinsic(prefer_literal=True)(_expand))
struct_at = cast(_StructAt, intrinsic(_struct_at))
words_at = cast(Callable[[int], list[int]], intrinsic(_words_at))
