"""Layers that pick values rather than compute them."""

from rnncell.cpu.emit.intrinsics import emitted, words_at
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.emit.vector import Emitter, Word
from rnncell.cpu.kernels.moving import CLEAR, COPY, copy_vectors, move
from rnncell.cpu.kernels.ops.transfer import Shift
from rnncell.cpu.runtime.call_state import BAD_ID, Chain, Rows, length_of, portion, row_address
from rnncell.cpu.targets import VECTOR_BYTES


class Lookup(Struct):
    chain: Chain
    source: Rows
    target: Rows
    table: int
    entries: int
    vectors: int


@Kernel
def run_embedding(op: Lookup, _: int, part: int, parts: int) -> None:
    """An entry of the table is a padded row."""
    chain = op.chain
    first, last = portion(chain.rows, part, parts)
    for row in range(first, last):
        entry = words_at(row_address(op.source, chain, row))[0]
        if not 0 <= entry < op.entries:
            chain.lane.call.status, entry = BAD_ID, 0
        source = op.table + entry * op.vectors * VECTOR_BYTES
        copy_vectors(row_address(op.target, chain, row), source, op.vectors)


@Kernel
def run_rearrange(op: Lookup, _: int, part: int, parts: int) -> None:
    """An entry of the table is a stretch of floats: target, source (negative for zeros), count."""
    chain, table = op.chain, words_at(op.table)
    first, last = portion(chain.rows, part, parts)
    for row in range(first, last):
        source, target = row_address(op.source, chain, row), row_address(op.target, chain, row)
        for entry in range(0, 3 * op.entries, 3):
            origin = table[entry + 1]
            action = CLEAR if origin < 0 else COPY
            move(target + 4 * table[entry], source + 4 * origin, table[entry + 2], action)


@emitted
def _divide(emit: Emitter, target: Word, source: Word, vectors: Word, count: Word) -> None:
    divisor = emit.real(count)
    for index in emit.range(0, vectors):
        offset = index * emit.vector_bytes
        (target.pointer + offset).store((source.pointer + offset).load() / divisor)


@Kernel
def run_average(op: Shift, _: int, part: int, parts: int) -> None:
    """Divide each pooled row by its length."""
    chain = op.chain
    for row in range(chain.rows):
        source, target = row_address(op.source, chain, row), row_address(op.target, chain, row)
        _divide(target, source, op.vectors, max(1, length_of(chain.lane, row)))
