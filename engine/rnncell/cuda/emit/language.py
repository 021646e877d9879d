"""What kernels are written in, beyond plain Python.

Everything here is an ordinary function, which the simulator simply calls. Registering it tells
numba-cuda how to compile such a call.
"""

from collections.abc import Callable
from typing import Annotated, Any, cast, get_type_hints

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin, register_jitable, type_callable
from numba.cuda.typing.templates import infer_global, make_concrete_template, signature

_FLOATS = types.CPointer(types.float32)
_OPERANDS = {
    "f": types.float32,
    "r": types.uint32,
    "s": types.uint32,
    "l": types.int64,
    "p": _FLOATS,
}
_SHARED = "rnncell_shared"

Float = np.float32
Pointer = Annotated[Any, _FLOATS]  # in the simulator, a flat array
Integers = Annotated[Any, types.CPointer(types.int64)]


def parameter_types(function: Callable[..., None]) -> tuple[Any, ...]:
    """Of a function that takes `Pointer`, `Integers` and `int`."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    return tuple(types.int64 if hint is int else hint.__metadata__[0] for hint in hints.values())


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that kernels may call."""
    return cast(Function, register_jitable(forceinline=True)(function))


def unrolled(count: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turns `body(index, ...)` into a function of the rest that runs it `count` times.

    The compiler unrolls only short loops by itself, and numba has no way to ask for more.
    """

    def repeat(body: Callable[..., None]) -> Callable[..., None]:
        parameters = parameter_types(inlined(body))

        def loop(*arguments: Any) -> None:
            for index in range(count):
                body(index, *arguments)

        def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
            typing = context.typing_context
            callee = typing.resolve_value_type(body)
            call = context.get_function(callee, callee.get_call_type(typing, parameters, {}))
            for index in range(count):
                call(builder, (ir.IntType(64)(index), *values))
            return context.get_dummy_value()

        _register(loop, types.none, parameters[1:], emit)
        return loop

    return repeat


def instruction[Function: Callable[..., Any]](
    ptx: str, takes: str = "", gives: str = "", pure: bool = False
) -> Callable[[Function], Function]:
    """Compiles calls of a function to inline PTX.

    Operands are a letter each: f for a float, r and l for 32 and 64 bits, p for a pointer, and s
    for a position in shared memory, which the PTX gets as an address.
    """
    results = [_OPERANDS[letter] for letter in gives]
    result = _returned(results, types.Tuple, types.none)
    constraints = [f"={letter}" for letter in gives]
    constraints += takes.replace("p", "l").replace("s", "r")
    if not pure:
        constraints.append("~{memory}")

    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        operands = [
            _shared_address(builder, value) if letter == "s" else value
            for letter, value in zip(takes, values, strict=True)
        ]
        fields = [context.get_value_type(each) for each in results]
        returned = _returned(fields, ir.LiteralStructType, ir.VoidType())
        form = ir.FunctionType(returned, [operand.type for operand in operands])
        code = ir.InlineAsm(form, ptx, ",".join(constraints), side_effect=not pure)
        # Otherwise a barrier could be copied into branches that a warp's threads take apart.
        value = builder.call(code, operands, attrs=() if pure else ("convergent",))
        if len(fields) > 1:
            return context.make_tuple(builder, result, cgutils.unpack_tuple(builder, value))
        return value if fields else context.get_dummy_value()

    return lambda function: _register(function, result, tuple(map(_OPERANDS.get, takes)), emit)


def _returned(results: list[Any], several: Callable[[list[Any]], Any], nothing: Any) -> Any:
    """The type that a function with results of these types returns."""
    if len(results) > 1:
        return several(results)
    return results[0] if results else nothing


def _register[Function: Callable[..., Any]](
    function: Function, result: Any, parameters: tuple[Any, ...], emit: Any
) -> Function:
    cases = [signature(result, *parameters)]
    infer_global(
        function, types.Function(make_concrete_template(function.__name__, function, cases))
    )
    lower_builtin(function, *parameters)(emit)
    return function


def _shared_address(builder: Any, at: Any) -> Any:
    """In the shared memory that the launch asked for."""
    memory = builder.module.globals.get(_SHARED)
    if memory is None:
        floats = ir.ArrayType(ir.FloatType(), 0)
        memory = ir.GlobalVariable(builder.module, floats, _SHARED, addrspace=3)
        memory.align = 16
    return builder.add(builder.ptrtoint(memory, at.type), builder.mul(at, at.type(4)))


def given(pointer: Any) -> bool:
    """An absent tensor is None in the simulator, and a null pointer on the GPU."""
    return pointer is not None


def _is_not_null(_: Any, builder: Any, __: Any, values: list[Any]) -> Any:
    return cgutils.is_not_null(builder, *values)


type_callable(given)(lambda _: lambda pointer: types.boolean)
lower_builtin(given, types.CPointer)(_is_not_null)


def registers(count: int) -> Pointer:
    """A thread's own floats. `count` is a constant, and so is every index once loops unroll."""
    return np.full(count, np.nan, np.float32)


def _allocate(_: Any, builder: Any, call: Any, __: Any) -> Any:
    array = cgutils.alloca_once(builder, ir.ArrayType(ir.FloatType(), call.args[0].literal_value))
    return builder.bitcast(array, ir.FloatType().as_pointer())


type_callable(registers)(
    lambda _: lambda count: _FLOATS if isinstance(count, types.IntegerLiteral) else None
)
lower_builtin(registers, types.IntegerLiteral)(_allocate)
