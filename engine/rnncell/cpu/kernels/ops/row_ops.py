"""Simple ops over the rows of a time tile: applying a pointwise kernel, copying and averaging."""

from typing import Any

from rnncell.cpu.emit.intrinsics import call, emitted
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.emit.vector import Emitter, Word
from rnncell.cpu.kernels.copying import COPY, copy_vectors, move
from rnncell.cpu.kernels.pointwise.operands import Patch
from rnncell.cpu.runtime.call_state import (
    Rows,
    TimeLoop,
    length_of,
    portion,
    row_address,
    rows_in,
    start_of,
)


class Map(Struct):
    loop: TimeLoop
    kernel: int
    table: Any  # see `Patch`
    strips: int


@Kernel
def run_map(op: Map, _: int, part: int, parts: int) -> None:
    first, last = portion(op.loop.rows, part, parts)
    patch = Patch(
        table=op.table,
        first_row=op.loop.first_row,
        now=first,
        before=first,
        rows=last - first,
        first_strip=0,
        last_strip=op.strips,
    )
    call(op.kernel, patch)


class RowCopy(Struct):
    loop: TimeLoop
    source: Rows
    target: Rows
    vectors: int  # in a row


@Kernel
def run_copy(op: RowCopy, _: int, part: int, parts: int) -> None:
    """Copy the whole tile. In both the source and the target, rows are `vectors` apart."""
    source = row_address(op.source, op.loop, 0)
    target = row_address(op.target, op.loop, 0)
    copy_vectors(target, source, op.loop.rows * op.vectors)


@Kernel
def run_carry(op: RowCopy, _: int, part: int, parts: int) -> None:
    """Put the earlier tile's last step where this one looks for the state before its first."""
    loop = op.loop
    if not loop.opening:
        rows = rows_in(loop.starts, -1)
        source = row_address(op.source, loop, loop.earlier_rows - rows)
        floats = rows * op.source.stride // 4
        move(row_address(op.target, loop, -rows), source, floats, COPY)


@Kernel
def run_delay(op: RowCopy, _: int, part: int, parts: int) -> None:
    """Give each row of the target the source's value of one step earlier."""
    loop = op.loop
    first, last = portion(loop.steps, part, parts)
    for step in range(first, last):
        before = start_of(loop.starts, step - 1)
        now = start_of(loop.starts, step)
        for row in range(rows_in(loop.starts, step)):
            source = row_address(op.source, loop, before + row)
            copy_vectors(row_address(op.target, loop, now + row), source, op.vectors)


@emitted
def _divide(emit: Emitter, target: Word, source: Word, vectors: Word, count: Word) -> None:
    divisor = emit.real(count)
    for index in emit.range(0, vectors):
        offset = index * emit.vector_bytes
        (target.pointer + offset).store((source.pointer + offset).load() / divisor)


@Kernel
def run_average(op: RowCopy, _: int, part: int, parts: int) -> None:
    """Divide each pooled row by its length."""
    loop = op.loop
    for row in range(loop.rows):
        source = row_address(op.source, loop, row)
        target = row_address(op.target, loop, row)
        _divide(target, source, op.vectors, max(1, length_of(loop.shard, row)))
