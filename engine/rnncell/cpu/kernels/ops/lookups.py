"""Layers that pick values rather than compute them."""

from typing import NamedTuple

from rnncell.cpu.emit.host import VECTOR_BYTES
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct, tuples_at, words_at
from rnncell.cpu.kernels.copying import CLEAR, COPY, copy_vectors, move
from rnncell.cpu.runtime.call_state import BAD_ID, Rows, TimeLoop, portion, row_address


class Lookup(Struct):
    loop: TimeLoop
    source: Rows
    target: Rows
    table: int
    entries: int
    vectors: int


@Kernel
def run_embedding(op: Lookup, _: int, part: int, parts: int) -> None:
    """An entry of the table is a padded row."""
    loop = op.loop
    first, last = portion(loop.rows, part, parts)
    for row in range(first, last):
        entry = words_at(row_address(op.source, loop, row))[0]
        if not 0 <= entry < op.entries:
            loop.shard.call.status = BAD_ID
            entry = 0
        source = op.table + entry * op.vectors * VECTOR_BYTES
        copy_vectors(row_address(op.target, loop, row), source, op.vectors)


class Stretch(NamedTuple):
    """Floats that move together, by their places in a row."""

    target: int
    source: int  # negative for zeros
    floats: int


@Kernel
def run_rearrange(op: Lookup, _: int, part: int, parts: int) -> None:
    """An entry of the table is a `Stretch`."""
    loop = op.loop
    table = tuples_at(Stretch, op.table)
    first, last = portion(loop.rows, part, parts)
    for row in range(first, last):
        source = row_address(op.source, loop, row)
        target = row_address(op.target, loop, row)
        for entry in range(op.entries):
            stretch = table[entry]
            action = CLEAR if stretch.source < 0 else COPY
            move(target + 4 * stretch.target, source + 4 * stretch.source, stretch.floats, action)
