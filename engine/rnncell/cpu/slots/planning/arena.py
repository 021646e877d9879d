"""Where each slot lies. Memory is handed out as the nodes are laid out, and soon used again."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import LANES, VECTOR_BYTES
from rnncell.cpu.slots.building.nodes import Computation, Float32s
from rnncell.cpu.slots.building.tensor import Slots

Places = NDArray[np.int64]  # offsets in the arena, in bytes

_NOWHERE = np.iinfo(np.int64).min


@dataclass(eq=False)
class Extent:
    """Vectors that are taken and given back together."""

    start: int
    end: int
    last_use: int  # the number of the last node that reads them


class SlotArena:
    """Constants lie below offset 0, and are never overwritten."""

    def __init__(self, computation: Computation, last_use: NDArray[np.int64]) -> None:
        self.nbytes = 0  # from offset 0 on
        self.now = 0  # the number of the node that is being laid out
        self._values = computation.constants
        self._last_use = last_use
        self._places = computation.for_each_slot(_NOWHERE)
        self._constants: dict[bytes, int] = {}  # the place of each distinct vector
        self._gaps: list[tuple[int, int]] = []  # sorted, and never touching
        self._taken: dict[int, set[Extent]] = defaultdict(set)  # by last use

    def places(self, slots: Slots) -> Places:
        """Where slots lie. A constant gets a vector that holds it in every lane."""
        places: Places = self._places[slots]
        if places.size and places.min() == _NOWHERE:
            new = np.unique(slots[places == _NOWHERE])
            self._places[new] = self.constant_vectors(np.repeat(new[:, None], LANES, axis=1))
            places = self._places[slots]
        return places

    def constant_vectors(self, slots: Slots) -> Places:
        """The places of vectors that hold these (vectors, LANES) constants."""
        assert slots.max() < 0, "a slot is read before it is filled"
        values = np.ascontiguousarray(self._values[~slots])
        vectors = values.view(f"V{VECTOR_BYTES}").ravel().tolist()
        known = self._constants
        return np.array([known.setdefault(v, -(len(known) + 1) * VECTOR_BYTES) for v in vectors])

    def constants(self) -> Float32s:
        """The memory below offset 0."""
        return np.frombuffer(b"".join(reversed(self._constants)), np.float32)

    def take(self, vectors: int, slots: Slots | None = None) -> int:
        """The start of vectors that stay until these slots' last use, or else for this node."""
        nbytes = vectors * VECTOR_BYTES
        extent = Extent(self._find_room(nbytes), 0, self._last_use_of(slots))
        extent.end = extent.start + nbytes
        self._taken[extent.last_use].add(extent)
        return extent.start

    def take_over(self, operands: Places, slots: Slots) -> int | None:
        """The start of an operand that a map's result can overwrite, which spares the caches.

        `operands` is (arity, vectors). Each vector must be read only just before it is written.
        """
        steps = np.arange(operands.shape[1]) * VECTOR_BYTES
        for extent in sorted(self._taken[self.now], key=lambda extent: extent.start):
            is_full = 2 * len(steps) * VECTOR_BYTES > extent.end - extent.start
            if not is_full or extent.start not in operands[:, 0]:
                continue
            written = extent.start + steps
            overlaps = (operands > extent.start - VECTOR_BYTES) & (operands < written)
            if written[-1] < extent.end and not overlaps.any():
                self._taken[self.now].remove(extent)
                extent.last_use = self._last_use_of(slots)
                self._taken[extent.last_use].add(extent)
                return extent.start
        return None

    def assign(self, slots: Slots, places: Places) -> None:
        self._places[slots] = places

    def finish_node(self) -> None:
        for extent in self._taken.pop(self.now, ()):
            self._give_back(extent.start, extent.end)
        self.now += 1

    def _last_use_of(self, slots: Slots | None) -> int:
        return self.now if slots is None else max(self.now, int(self._last_use[slots].max()))

    def _find_room(self, nbytes: int) -> int:
        """The lowest gap that fits, so that the same few cache lines are used over and over."""
        for index, (start, end) in enumerate(self._gaps):
            if end - start >= nbytes or end == self.nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, end)] * (start + nbytes < end)
                break
        else:
            start = self.nbytes
        self.nbytes = max(self.nbytes, start + nbytes)
        return start

    def _give_back(self, start: int, end: int) -> None:
        index = bisect.bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index > 0 and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
