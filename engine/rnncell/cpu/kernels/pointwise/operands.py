"""How a pointwise kernel reaches its operands: by name, a row and a vector of units at a time."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rnncell.cpu.emit.intrinsics import expand, template
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.vector import Emitter, Mask, Pointer, Vec, Word

# Which of an operand's rows is meant: the one being computed, the same one a step earlier, or that
# of an operand which holds just one step's rows.
When = Literal["now", "before", "carried"]


# `W` is int in the loops that call a kernel, and Word while it is generated.
class Patch[W: (int, Word)](NamedTuple):
    """What one call of a pointwise kernel computes: some strips of some rows."""

    table: W  # the width in floats, then the address of each operand's `Rows`
    first_row: W  # of the time tile, in the whole sequence
    now: W  # the first row to compute, in the time tile
    before: W  # that row a step earlier
    rows: W
    first_strip: W
    last_strip: W


@dataclass(frozen=True)
class Row:
    """One row of each operand, at the step that is being computed."""

    emit: Emitter
    width: Word
    first_strip: Word
    last_strip: Word
    pointer: Callable[[str, When], Pointer]  # of an operand's name
    present: Callable[[str], Word]

    def strips(self) -> Iterator[Strip]:
        for index in self.emit.range(self.first_strip, self.last_strip):
            yield Strip(self, index)

    def scalar(self, name: str, index: int = 0) -> Vec:
        return (self.pointer(name, "now") + 4 * index).splat()


@dataclass(frozen=True)
class Strip:
    """One vector of units in a row.

    Operands with several gates hold them side by side for each strip (`interleaved`), or each in
    a stretch of its own (`planes`).
    """

    row: Row
    index: Word
    when: When = "now"

    @property
    def before(self) -> Strip:
        return Strip(self.row, self.index, "before")

    @property
    def carried(self) -> Strip:
        return Strip(self.row, self.index, "carried")

    @property
    def real(self) -> Mask:
        """The lanes that are not padding."""
        return self.row.emit.first_lanes(self.row.width - self.index * self.row.emit.cpu.lanes)

    def _at(self, name: str, vector: Word) -> Pointer:
        return self.row.pointer(name, self.when) + vector * self.row.emit.vector_bytes

    def _plane(self, name: str, plane: int) -> Pointer:
        lanes = self.row.emit.cpu.lanes
        vectors_in_plane = (self.row.width + (lanes - 1)) // lanes
        return self._at(name, vectors_in_plane * plane + self.index)

    def __getitem__(self, name: str) -> Vec:
        return self._at(name, self.index).load()

    def __setitem__(self, name: str, value: Vec) -> None:
        self._at(name, self.index).store(value)

    def interleaved(self, name: str, gates: int) -> tuple[Vec, ...]:
        return tuple(self._at(name, self.index * gates + gate).load() for gate in range(gates))

    def planes(self, name: str, count: int) -> tuple[Vec, ...]:
        return tuple(self._plane(name, plane).load() for plane in range(count))

    def set_planes(self, name: str, *values: Vec | None) -> None:
        """A plane whose value is None is left as it is."""
        for plane, value in enumerate(values):
            if value is not None:
                self._plane(name, plane).store(value)

    def set_real_planes(self, name: str, *values: Vec | None) -> None:
        """With zeros for the padding, in an operand whose whole width a product sums over."""
        masked = (None if value is None else self.real.select(value, 0) for value in values)
        self.set_planes(name, *masked)

    def offer_planes(self, name: str, *values: Vec | None) -> None:
        """Store them if the operand is there."""
        with self.row.emit.when(self.row.present(name)):
            self.set_planes(name, *values)


@dataclass(frozen=True)
class Pointwise:
    """A kernel that takes a `Patch`, and the names of the operands in its table."""

    kernel: Kernel
    operands: tuple[str, ...]


def _emit_rows(
    body: Callable[[Row], None], operands: tuple[str, ...], emit: Emitter, patch: Patch[Word]
) -> None:
    # Read up front, since LLVM must assume that any store may change the table.
    table = patch.table.pointer
    width = table.word(0)
    addresses: dict[str, Word] = {}
    strides: dict[str, Word] = {}
    origins: dict[str, Pointer] = {}
    for index, name in enumerate(operands, start=1):
        rows = table.word(index).pointer
        address, stride, advance = (rows.word(field) for field in range(3))  # as in `Rows`
        addresses[name] = address
        strides[name] = stride
        origins[name] = address.pointer + patch.first_row * advance
    first_rows = {"now": patch.now, "before": patch.before, "carried": emit.word(0)}

    def pointer(row: Word, name: str, when: When) -> Pointer:
        return origins[name] + (first_rows[when] + row) * strides[name]

    for row in emit.range(0, patch.rows):
        locate = functools.partial(pointer, row)
        body(Row(emit, width, patch.first_strip, patch.last_strip, locate, addresses.__getitem__))


def pointwise(name: str, operands: str, body: Callable[[Row], None]) -> Pointwise:
    """Make a kernel of `body`. `name` must tell it from every other."""
    names = tuple(operands.split())
    template(name, functools.partial(_emit_rows, body, names))

    def kernel(patch: Patch[int]) -> None:
        expand(name, patch)

    return Pointwise(Kernel(kernel, name), names)
