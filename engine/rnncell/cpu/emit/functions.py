"""Functions inside a kernel, for code that needs all the registers to itself."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rnncell.cpu.emit.vector import I64, Emitter, Word

Function = Any  # llvmlite's


def define(emit: Emitter, name: str, arity: int, body: Callable[..., None]) -> Function:
    """Add a function of `arity` words that is never inlined. `body(emitter, *words)` fills it."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * arity)
    function = ir.Function(emit.builder.module, signature, name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = Emitter(ir.IRBuilder(function.append_basic_block()), emit.target)
    body(inner, *(Word(inner, argument) for argument in function.args))
    inner.builder.ret_void()
    return function


def call_from_table(
    name: str, define_all: Callable[[], list[Function]], index: Word, words: Sequence[Word]
) -> None:
    """Call the function with this index. A kernel defines the table of each `name` only once."""
    builder = index.emit.builder
    table = builder.module.globals.get(name)
    if table is None:
        table = cgutils.global_constant(builder, name, ir.Constant.literal_array(define_all()))
    function = builder.load(builder.gep(table, [I64(0), index.value]))
    builder.call(function, [word.value for word in words])
