"""Kernels that fill one vector after another: maps, folds, gathers and look-ups."""

from rnncell.cpu.emit.vector import F32, I32, I64, Emitter, Variable, Vec, Word
from rnncell.cpu.slots.kernels.functions import FUNCTIONS
from rnncell.cpu.slots.kernels.instructions import (
    FOLDED_TOGETHER,
    FoldVectors,
    GatherVectors,
    InterpreterState,
    LookUpRows,
    MapVectors,
    Table,
)

FOLDS = ("add", "multiply", "maximum", "minimum", "dot")


def emit_map(name: str, emit: Emitter, machine: InterpreterState) -> None:
    function = FUNCTIONS[name]
    fields: MapVectors[Word, Table] = machine.fields(MapVectors)
    for vector in emit.range(0, fields.vectors):
        places = fields.operands.after(vector * function.arity)
        operands = [(machine.arena + places[index]).load() for index in range(function.arity)]
        (machine.arena + fields.out + vector * emit.vector_bytes).store(function.emit(*operands))


def emit_fold(name: str, emit: Emitter, machine: InterpreterState) -> None:
    fields: FoldVectors[Word, Table] = machine.fields(FoldVectors)
    arity = 2 if name == "dot" else 1

    def operands_of(term: Word, result: int) -> list[Vec]:
        places = fields.operands.after((term * FOLDED_TOGETHER + result) * arity)
        return [(machine.arena + places[index]).load() for index in range(arity)]

    def begin(a: Vec, b: Vec | None = None) -> Vec:
        return a if b is None else a * b

    def combine(total: Vec, a: Vec, b: Vec | None = None) -> Vec:
        return FUNCTIONS[name].emit(total, a) if b is None else a.fma(b, total)

    for block in emit.range(0, fields.blocks):
        first = block * fields.terms
        totals = [Variable(begin(*operands_of(first, n))) for n in range(FOLDED_TOGETHER)]
        for term in emit.range(first + 1, first + fields.terms):
            for result, total in enumerate(totals):
                total.set(combine(total.get(), *operands_of(term, result)))
        out = machine.arena + fields.out + block * (FOLDED_TOGETHER * emit.vector_bytes)
        for result, total in enumerate(totals):
            (out + result * emit.vector_bytes).store(total.get())


def emit_splat(emit: Emitter, machine: InterpreterState) -> None:
    """A vector's source is the place of the one float that fills it."""
    fields: GatherVectors[Word, Table] = machine.fields(GatherVectors)
    for vector in emit.range(0, fields.vectors):
        value = (machine.arena + fields.sources[vector]).splat()
        (machine.arena + fields.out + vector * emit.vector_bytes).store(value)


def emit_copy(emit: Emitter, machine: InterpreterState) -> None:
    """A vector's source is the place of a whole vector."""
    fields: GatherVectors[Word, Table] = machine.fields(GatherVectors)
    for vector in emit.range(0, fields.vectors):
        value = (machine.arena + fields.sources[vector]).load()
        (machine.arena + fields.out + vector * emit.vector_bytes).store(value)


def emit_gather(emit: Emitter, machine: InterpreterState) -> None:
    """A vector's sources are the places of its lanes."""
    fields: GatherVectors[Word, Table] = machine.fields(GatherVectors)
    for vector in emit.range(0, fields.vectors):
        places = fields.sources.after(vector * emit.cpu.lanes)
        value = emit.floats(None)
        for lane in range(emit.cpu.lanes):
            element = (machine.arena + places[lane]).read(F32)
            value = emit.builder.insert_element(value, element, I32(lane))
        (machine.arena + fields.out + vector * emit.vector_bytes).write(value)


def emit_lookup(wide: bool, emit: Emitter, machine: InterpreterState) -> None:
    fields: LookUpRows[Word, Table] = machine.fields(LookUpRows)
    runs = emit.cpu.lanes if wide else 1
    entries = emit.real(fields.entries)
    for row in emit.range(0, fields.rows):
        for run in emit.range(0, runs):
            given = (machine.arena + fields.ids[row] + run * 4).splat()
            index = (given < 0).select(given + entries, given)
            index = ((index > -1) & (index < entries)).select(index, entries)
            entry = Word(emit, emit.builder.fptosi(index.first, I64))
            source = machine.weights + fields.table + entry * fields.columns * 4
            target = machine.arena + fields.out + (row * fields.columns * runs + run) * 4
            for column in emit.range(0, fields.columns):
                (target + column * (4 * runs)).write((source + column * 4).read(F32))
