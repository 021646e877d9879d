"""The kernel that runs a program's instructions, and the table of their operations."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from rnncell.cpu.emit import functions
from rnncell.cpu.emit.host import CPU
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.vector import Emitter, Word
from rnncell.cpu.slots.kernels import tiles, transfers, vectors
from rnncell.cpu.slots.kernels.functions import FUNCTIONS
from rnncell.cpu.slots.kernels.instructions import InterpreterState, Table
from rnncell.cpu.targets import Cpu
from rnncell.kernel_cache import digest_files

SOURCES = digest_files(sorted(Path(__file__).parent.glob("*.py")))

Operation = Callable[[Emitter, InterpreterState], None]


def operations(cpu: Cpu) -> dict[str, Operation]:
    table: dict[str, Operation] = {
        "splat": vectors.emit_splat,
        "gather": vectors.emit_gather,
        "transpose": transfers.emit_transpose,
        "copy_vectors": vectors.emit_copy,
        "copy_spans": transfers.emit_copy,
    }
    for form, wide in ("narrow", False), ("wide", True):
        table[f"{form}_load"] = partial(transfers.emit_load, wide)
        table[f"{form}_store"] = partial(transfers.emit_store, wide)
        table[f"{form}_lookup"] = partial(vectors.emit_lookup, wide)
    for name in FUNCTIONS:
        table[f"map_{name}"] = partial(vectors.emit_map, name)
    for name in vectors.FOLDS:
        table[f"fold_{name}"] = partial(vectors.emit_fold, name)
    for shape in tiles.tile_shapes(cpu):
        table[shape.name] = partial(tiles.emit_tiles, shape)
    return table


OPCODES = {name: opcode for opcode, name in enumerate(operations(CPU))}


def define_operation(emit: Emitter, name: str, operation: Operation) -> functions.Function:
    def body(inner: Emitter, *words: Word) -> None:
        operation(inner, InterpreterState(*words))

    return functions.define(emit, f"slots_{name}", len(InterpreterState._fields), body)


@emitted
def _run_instructions(emit: Emitter, code: Word, arena: Word, weights: Word, group: Word) -> None:
    def define_all() -> list[functions.Function]:
        return [define_operation(emit, *entry) for entry in operations(emit.cpu).items()]

    words = Table(code.pointer)
    for index in emit.range(0, words[0]):
        opcode, start = words[index * 2 + 1], words[index * 2 + 2]
        machine = InterpreterState(code + start, arena, weights, group)
        functions.call_from_table("slot_operations", define_all, opcode, machine)


def _interpret(code: int, arena: int, weights: int, group: int) -> None:
    """The code begins with the count of instructions, and then each one's opcode and offset."""
    _run_instructions(code, arena, weights, group)


interpret = Kernel(_interpret, "interpret", SOURCES)
