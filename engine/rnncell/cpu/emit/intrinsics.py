"""How numba's loops reach emitted vector code, and other kernels.

A *template* is a function `emit(emitter, *arguments)` that appends instructions. Each integer,
struct or list that compiled code passes comes to it as a `Word`, and each named tuple as the same
tuple of words.
"""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.vector import I64, Emitter, Word

Template = Callable[..., Word | None]

_templates: dict[str, Template] = {}


def template(name: str, emit: Template) -> str:
    """Register a template, which compiled code expands with `expand(name, ...)`.

    For kernels that are closures: one over an `emitted` function would miss the disk cache.
    """
    _templates[name] = emit
    return name


def _as_words(emit: Emitter, kind: Any, value: Any) -> Any:
    builder = emit.builder
    if isinstance(value.type, ir.Aggregate):  # a tuple
        members = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        words = [_as_words(emit, *member) for member in members]
        return kind.instance_class(*words) if hasattr(kind, "instance_class") else tuple(words)
    if isinstance(kind, types.CPointer):
        value = builder.ptrtoint(value, I64)
    elif isinstance(kind, types.Boolean):
        value = builder.zext(value, I64)
    return Word(emit, value)


def _lowering(emit: Template) -> Callable[..., Any]:
    """Lowers an intrinsic whose last parameter gathers the template's arguments."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(builder, TARGET)
        result = emit(emitter, *_as_words(emitter, signature.args[-1], values[-1]))
        return I64(0) if result is None else result.value

    return lower


def emitted(emit: Template) -> Callable[..., int]:
    """Make a template a function for compiled code to call."""

    def typer(_: Any, *args: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(args)), _lowering(emit)

    return cast(Callable[..., int], intrinsic(typer))


def _expand(_: Any, name: Any, *args: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    signature = types.int64(name, types.StarArgTuple.from_types(args))
    return signature, _lowering(_templates[name.literal_value])


expand = cast(Callable[..., int], intrinsic(prefer_literal=True)(_expand))


@emitted
def call(emit: Emitter, address: Word, *arguments: Word | tuple[Word, ...]) -> None:
    """Call the `Kernel` at an address."""
    words: list[Word] = []
    for argument in arguments:  # numba passes a tuple as its members
        words += argument if isinstance(argument, tuple) else [argument]
    builder = emit.builder
    convention = cpu_target.target_context.call_conv
    function = convention.get_function_type(types.none, (types.int64,) * len(words))
    callee = builder.inttoptr(address.value, function.as_pointer())
    # numba's convention starts with places for a result and an exception. Kernels have neither.
    unread = [cgutils.alloca_once(builder, kind.pointee) for kind in function.args[:2]]
    builder.call(callee, [*unread, *(word.value for word in words)])
