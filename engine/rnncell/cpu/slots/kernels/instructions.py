"""The instruction set: what the planner writes and the kernels read.

A program runs in an *arena*, in one of two *forms*. In the narrow form it takes one run, and a slot
is a float. In the wide form it takes a *group* of runs, and a slot is a vector with a lane for
each. Both do the same arithmetic in the same order, so a run has the same bits in either.

An instruction is a record of int32 fields, followed by its tables. A field of type `N` is a
number, and one of type `T` is a table. The planner fills it with an int or an array, and a kernel
sees a `Word` or a `Table`. Places in the arena are offsets in bytes; those of constants are
negative.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from rnncell.cpu.emit.vector import I32, I64, Pointer, Word

FOLDED_TOGETHER = 4  # results that a fold works on at once, to hide the latency of each


class MapVectors[N, T](NamedTuple):
    """Vector i from `out` on is a function of the vectors at `operands[i]`."""

    vectors: N
    out: N
    operands: T  # (vectors, arity)


class FoldVectors[N, T](NamedTuple):
    """Each vector from `out` on combines its terms, in order."""

    blocks: N
    terms: N
    out: N
    operands: T  # (blocks, terms, FOLDED_TOGETHER, operands of a term)


class GatherVectors[N, T](NamedTuple):
    """Each vector from `out` on is put together from floats that lie apart."""

    vectors: N
    out: N
    sources: T  # (vectors, what the kind of gather needs)


class MultiplyTiles[N, T](NamedTuple):
    """out = bias + a @ weights, for blocks of rows and strips of columns that each fill a tile.

    A strip of weights is lines of a tile's width, of which the first is the bias. Step k multiplies
    line `k + skipped[segment]` by each row's element at `bases[block, segment, row] + steps[k]`.
    A *segment* is a range of steps over which the rows keep their distances and no line is skipped.
    """

    blocks: N
    strips: N
    segments: N
    weights: N
    weights_in_arena: N  # 1 if they are computed at run time
    strip_bytes: N
    out: N  # the rows follow each other, each as wide as all the strips
    bounds: T  # (segments + 1,)
    skipped: T  # (segments,)
    steps: T  # (depth,)
    bases: T  # (blocks, segments, rows)


class LookUpRows[N, T](NamedTuple):
    """The rows of a table in the weights, one after another from `out` on.

    After its `entries` rows, the table has one more, for the ids that are outside it.
    """

    rows: N
    entries: N
    columns: N
    table: N
    out: N
    ids: T  # (rows,)


class MoveChunks[N, T](NamedTuple):
    """Moves *chunks*, of at most a vector of elements, between the callers' tensors and slots."""

    chunk_count: N
    chunks: T  # (count, 3): a tensor's number, an offset in bytes, and how many elements
    places: T  # (count, 1) in the narrow form, and (count, lanes) in the wide one


class CopySpans[N, T](NamedTuple):
    """Copies elements from inputs straight to outputs, in order, for each run."""

    span_count: N
    spans: T  # (count, 5): the source's tensor and offset, the target's, and the bytes


@dataclass(frozen=True)
class Table:
    """int32 numbers in memory."""

    start: Pointer

    def __getitem__(self, index: Word | int) -> Word:
        emit = self.start.emit
        number = (self.start + emit.word(index) * 4).read(I32)
        return Word(emit, emit.builder.sext(number, I64))

    def after(self, count: Word | int) -> Table:
        return Table(self.start + self.start.emit.word(count) * 4)


class InterpreterState(NamedTuple):
    """What a kernel is given."""

    instruction: Word
    arena_address: Word
    weights_address: Word
    group: Word  # points to the count of runs, and then each tensor's address for each lane

    @property
    def arena(self) -> Pointer:
        return self.arena_address.pointer

    @property
    def weights(self) -> Pointer:
        return self.weights_address.pointer

    @property
    def runs(self) -> Word:
        return self.group.pointer.word()

    def tensor(self, number: Word, lane: Word | int) -> Pointer:
        """Where a caller's tensor begins, for the run in this lane."""
        lanes = self.group.emit.cpu.lanes
        return (self.group.pointer + (number * lanes + lane) * 8).word(1).pointer

    def fields[Record: tuple[Any, ...]](self, kind: type[Record]) -> Record:
        """The instruction. A table's field holds its distance from the instruction's start."""
        start = self.instruction.pointer
        numbers = Table(start)
        _, table_type = kind.__type_params__
        values: list[Any] = [
            Table(start + numbers[index]) if hint is table_type else numbers[index]
            for index, hint in enumerate(get_type_hints(kind).values())
        ]
        return kind(*values)
