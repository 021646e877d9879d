"""Copying, adding and clearing floats. A copy keeps their bits, so it serves for integers too."""

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.vector import Emitter, Mask, Word

# FILL is a copy that goes on with zeros to the end of the target's last vector.
COPY, FILL, ADD, CLEAR = range(4)


@emitted
def move(emit: Emitter, target: Word, source: Word, count: Word, action: Word) -> None:
    whole = count // emit.cpu.lanes
    rest = count - whole * emit.cpu.lanes

    def one(chosen: int, offset: Word, mask: Mask | None) -> None:
        at = target.pointer + offset
        values = emit.vec(0) if chosen == CLEAR else (source.pointer + offset).load(mask)
        if chosen == ADD:
            values += at.load(mask)
        at.store(values, None if chosen == FILL else mask)

    for chosen in emit.cases(action, (COPY, FILL, ADD, CLEAR)):
        for index in emit.range(0, whole):
            one(chosen, index * emit.vector_bytes, None)
        with emit.when(rest):
            one(chosen, whole * emit.vector_bytes, emit.first_lanes(rest))


@inlined
def copy_vectors(target: int, source: int, vectors: int) -> None:
    move(target, source, vectors * LANES, COPY)
