"""Callers' float16, to and from float32. numpy takes some twenty times as long."""

from rnncell.cpu.emit.arrays import Addresses
from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import Entry
from rnncell.cpu.emit.structs import words_at
from rnncell.cpu.emit.vector import F16, Emitter, Word
from rnncell.cpu.kernels.product.arithmetic.floats import Float16, converts_halves


def emit_convert(emit: Emitter, halves: Word, floats: Word, vectors: Word, widens: Word) -> None:
    for case in emit.cases(widens, (0, 1)):
        for index in emit.range(0, vectors):
            narrow = halves.pointer + index * (emit.vector_bytes // 2)
            wide = floats.pointer + index * emit.vector_bytes
            if case:
                wide.store(Float16().weights(narrow))
            else:
                narrow.write(emit.builder.fptrunc(wide.load().value, emit.vector_of(F16)))


_convert = emitted(emit_convert)


@Entry
def convert(arrays: Addresses, vectors: int, widens: int) -> int:
    """`arrays` are the float16 and the float32 one."""
    addresses = words_at(arrays)
    return _convert(addresses[0], addresses[1], vectors, widens)


KERNELS = {convert} if converts_halves(TARGET) else set()
