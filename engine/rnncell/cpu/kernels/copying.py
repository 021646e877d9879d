"""Copying, adding and clearing floats. A copy keeps their bits, so it serves for integers too."""

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.vector import Emitter, Mask, Word

# FILL is a copy that goes on with zeros to the end of the target's last vector.
COPY, FILL, ADD, CLEAR = range(4)


@emitted
def move_rows(
    emit: Emitter,
    target: tuple[Word, Word],
    source: tuple[Word, Word],
    rows: Word,
    count: Word,
    action: Word,
) -> None:
    """`count` floats of each row. Target and source are an address, and the bytes to the next."""
    whole = count // emit.cpu.lanes
    rest = count - whole * emit.cpu.lanes

    def one(chosen: int, row: Word, offset: Word, mask: Mask | None) -> None:
        at, origin = (first.pointer + row * stride + offset for first, stride in (target, source))
        values = emit.vec(0) if chosen == CLEAR else origin.load(mask)
        if chosen == ADD:
            values += at.load(mask)
        at.store(values, None if chosen == FILL else mask)

    for chosen in emit.cases(action, (COPY, FILL, ADD, CLEAR)):
        for row in emit.range(0, rows):
            for index in emit.range(0, whole):
                one(chosen, row, index * emit.vector_bytes, None)
            with emit.when(rest):
                one(chosen, row, whole * emit.vector_bytes, emit.first_lanes(rest))


@inlined
def move(target: int, source: int, count: int, action: int) -> None:
    move_rows((target, 0), (source, 0), 1, count, action)


@inlined
def copy_vectors(target: int, source: int, vectors: int) -> None:
    move(target, source, vectors * LANES, COPY)
