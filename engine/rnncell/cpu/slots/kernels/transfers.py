"""Kernels that move elements between the callers' tensors and the arena, or transpose them."""

from collections.abc import Iterator

from rnncell.cpu.emit.vector import I8, Emitter, Mask, Pointer, Vec, Word
from rnncell.cpu.slots.kernels.instructions import (
    CopySpans,
    GatherVectors,
    InterpreterState,
    MoveChunks,
    Table,
)


def _transposed(vectors: list[Vec]) -> list[Vec]:
    """Lane j of vector i becomes lane i of vector j. A single vector stays as it is."""
    emit = vectors[0].emit
    lanes = emit.cpu.lanes
    half = len(vectors) // 2
    interleavings = [
        emit.integers([first + lane // 2 + lane % 2 * lanes for lane in range(lanes)])
        for first in (0, lanes // 2)
    ]
    for _ in range(half.bit_length()):
        vectors = [
            Vec(emit, emit.builder.shuffle_vector(low.value, high.value, order))
            for low, high in zip(vectors[:half], vectors[half:], strict=True)
            for order in interleavings
        ]
    return vectors


def _each_chunk(
    wide: bool, emit: Emitter, machine: InterpreterState
) -> Iterator[tuple[list[Pointer], list[Pointer], Word]]:
    """A chunk's address in each run's tensor, its places in the arena, and its length."""
    fields: MoveChunks[Word, Table] = machine.fields(MoveChunks)
    runs = emit.cpu.lanes if wide else 1
    for index in emit.range(0, fields.chunk_count):
        chunk = fields.chunks.after(index * 3)
        tensor, offset, length = chunk[0], chunk[1], chunk[2]
        places = fields.places.after(index * runs)
        outside = [machine.tensor(tensor, lane) + offset for lane in range(runs)]
        inside = [machine.arena + places[element] for element in range(runs)]
        yield outside, inside, length


def _each_mask(length: Word) -> Iterator[Mask | None]:
    """A whole chunk goes without a mask, which is slow on most CPUs."""
    emit = length.emit
    for is_whole in emit.cases(length.equals(emit.cpu.lanes), (1, 0)):
        yield None if is_whole else emit.first_lanes(length)


def emit_load(wide: bool, emit: Emitter, machine: InterpreterState) -> None:
    for outside, inside, length in _each_chunk(wide, emit, machine):
        for mask in _each_mask(length):
            vectors = _transposed([source.load(mask) for source in outside])
            for target, vector in zip(inside, vectors, strict=True):
                target.store(vector)


def emit_store(wide: bool, emit: Emitter, machine: InterpreterState) -> None:
    for outside, inside, length in _each_chunk(wide, emit, machine):
        vectors = _transposed([source.load() for source in inside])
        for mask in _each_mask(length):
            for target, vector in zip(outside, vectors, strict=True):
                target.store(vector, mask)


def emit_transpose(emit: Emitter, machine: InterpreterState) -> None:
    """Gathers `lanes` vectors from one table of sources: each next one lies a float further on."""
    fields: GatherVectors[Word, Table] = machine.fields(GatherVectors)
    lanes = emit.cpu.lanes
    for block in emit.range(0, fields.vectors // lanes):
        places = fields.sources.after(block * lanes)
        rows = [(machine.arena + places[lane]).load() for lane in range(lanes)]
        out = machine.arena + fields.out + block * (lanes * emit.vector_bytes)
        for index, column in enumerate(_transposed(rows)):
            (out + index * emit.vector_bytes).store(column)


def emit_copy(emit: Emitter, machine: InterpreterState) -> None:
    fields: CopySpans[Word, Table] = machine.fields(CopySpans)
    for run in emit.range(0, machine.runs):
        for index in emit.range(0, fields.span_count):
            span = fields.spans.after(index * 5)
            source = machine.tensor(span[0], run) + span[1]
            target = machine.tensor(span[2], run) + span[3]
            emit.call("memmove", I8.as_pointer(), target.value, source.value, span[4].value)
