"""Kernels that walk rows of named operands a vector at a time: the frame that their math fills."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rnncell.cpu.emit.intrinsics import call, expand, template
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.emit.vector import Emitter, Mask, Pointer, Vec, Word
from rnncell.cpu.runtime.call_state import Chain, portion

# A kernel's table holds the width in floats, then the address of each operand's `Rows`.
_TABLE_HEAD = 1


@dataclass(frozen=True)
class Row:
    """One row of each operand, at the step that is being computed."""

    emit: Emitter
    width: Word
    first_block: Word
    last_block: Word
    pointer: Callable[[str, str], Pointer]  # of an operand's name, and a `Block`'s `which`
    present: Callable[[str], Word]

    def blocks(self) -> Iterator["Block"]:
        for index in self.emit.range(self.first_block, self.last_block):
            yield Block(self, index)

    def scalar(self, name: str, index: int = 0) -> Vec:
        return (self.pointer(name, "now") + 4 * index).splat()


@dataclass(frozen=True)
class Block:
    """One vector of units in a row.

    `before` leads to the same units one step earlier, and `carried` to operands that hold just one
    step's rows. Operands with several gates hold them side by side for each block (`interleaved`),
    or each in a stretch of its own (`planes`).
    """

    row: Row
    index: Word
    which: str = "now"

    @property
    def before(self) -> "Block":
        return Block(self.row, self.index, "before")

    @property
    def carried(self) -> "Block":
        return Block(self.row, self.index, "carried")

    @property
    def real(self) -> Mask:
        """The lanes that are not padding."""
        return self.row.emit.first_lanes(self.row.width - self.index * self.row.emit.cpu.lanes)

    def _at(self, name: str, vector: Word) -> Pointer:
        return self.row.pointer(name, self.which) + vector * self.row.emit.vector_bytes

    def _plane(self, name: str, plane: int) -> Pointer:
        lanes = self.row.emit.cpu.lanes
        return self._at(name, (self.row.width + (lanes - 1)) // lanes * plane + self.index)

    def __getitem__(self, name: str) -> Vec:
        return self._at(name, self.index).load()

    def __setitem__(self, name: str, value: Vec) -> None:
        self._at(name, self.index).store(value)

    def interleaved(self, name: str, gates: int) -> tuple[Vec, ...]:
        return tuple(self._at(name, self.index * gates + gate).load() for gate in range(gates))

    def planes(self, name: str, count: int) -> tuple[Vec, ...]:
        return tuple(self._plane(name, plane).load() for plane in range(count))

    def set_planes(self, name: str, *values: Vec | None) -> None:
        for plane, value in enumerate(values):
            if value is not None:
                self._plane(name, plane).store(value)

    def set_real_planes(self, name: str, *values: Vec | None) -> None:
        """With zeros for the padding, in an operand whose whole width a product sums over."""
        self.set_planes(name, *(value and self.real.select(value, 0) for value in values))

    def offer_planes(self, name: str, *values: Vec | None) -> None:
        """Store them if the operand is there."""
        with self.row.emit.when(self.row.present(name)):
            self.set_planes(name, *values)


@dataclass(frozen=True)
class Pointwise:
    kernel: Kernel
    operands: tuple[str, ...]


def emit_rows(
    body: Callable[[Row], None],
    operands: tuple[str, ...],
    emit: Emitter,
    table: Word,
    first_row: Word,
    now: Word,
    before: Word,
    rows: Word,
    first_block: Word,
    last_block: Word,
) -> None:
    # Read up front, since LLVM must assume that any store may change the table.
    width = table.pointer.word()
    addresses, origins, strides = {}, {}, {}
    for index, name in enumerate(operands, _TABLE_HEAD):
        address, strides[name], advance = map(table.pointer.word(index).pointer.word, range(3))
        addresses[name], origins[name] = address, address.pointer + first_row * advance
    steps = {"now": now, "before": before, "carried": emit.word(0)}

    def pointer(row: Word, name: str, which: str) -> Pointer:
        return origins[name] + (steps[which] + row) * strides[name]

    for row in emit.range(0, rows):
        locate = functools.partial(pointer, row)
        body(Row(emit, width, first_block, last_block, locate, addresses.__getitem__))


def pointwise(name: str, operands: str, body: Callable[[Row], None]) -> Pointwise:
    """Make a kernel of `body`. `name` must tell it from every other."""
    names = tuple(operands.split())
    template(name, functools.partial(emit_rows, body, names))

    def kernel(
        table: int, first_row: int, now: int, before: int, rows: int, first: int, last: int
    ) -> None:
        expand(name, table, first_row, now, before, rows, first, last)

    return Pointwise(Kernel(kernel, name), names)


class Map(Struct):
    """A pointwise kernel over all the rows of a run."""

    chain: Chain
    kernel: int
    operands: list[int]
    blocks: int


@Kernel
def run_map(op: Map, _: int, part: int, parts: int) -> None:
    first, last = portion(op.chain.rows, part, parts)
    call(op.kernel, op.operands, op.chain.first_row, first, first, last - first, 0, op.blocks)
