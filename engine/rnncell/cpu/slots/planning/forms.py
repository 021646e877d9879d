"""The two forms: how each puts the elements of a node into vectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import LANES, VECTOR_BYTES
from rnncell.cpu.slots.building.tensor import Slots
from rnncell.cpu.slots.kernels.instructions import GatherVectors
from rnncell.cpu.slots.planning.arena import Places, SlotArena
from rnncell.cpu.slots.planning.assembler import Assembler

Indices = NDArray[np.int64]

SPARE = -1  # in place of an element, for a lane whose value does not matter

_LANE_OFFSETS = 4 * np.arange(LANES)
_GATHER_CYCLES = LANES
_SPLAT_CYCLES = 2
_TRANSPOSE_CYCLES = 3  # for each vector of a block
_MOST_ORDERS = 3  # operands whose order in memory is tried for a node's elements


class Vectors(NamedTuple):
    """The elements of a node, and of each of its operands, as vectors."""

    operands: Places  # (operands, vectors)
    offsets: Places  # of each element, from the start of the vectors of results


class ProgramForm(ABC):
    name: str
    slot_bytes: int

    def __init__(self, arena: SlotArena) -> None:
        self.arena = arena
        self.assembler = Assembler()

    @abstractmethod
    def vectors(self, operands: Slots, cycles: float) -> Vectors:
        """Arrange (operands, elements) slots, for an operation that takes `cycles` a vector."""

    @abstractmethod
    def chunk_places(self, slots: Slots, is_used: NDArray[np.bool_]) -> Places:
        """The vectors that hold (chunks, LANES) slots: one for a chunk, or one for each slot."""


class WideForm(ProgramForm):
    name = "wide"
    slot_bytes = VECTOR_BYTES

    def vectors(self, operands: Slots, cycles: float) -> Vectors:
        places = self.arena.places(operands)
        # Follow the memory of the operand that spans the most of it.
        leader = np.maximum(places, 0)
        order = np.argsort(leader[np.argmax(np.ptp(leader, axis=1))], kind="stable")
        offsets = np.empty_like(order)
        offsets[order] = np.arange(len(order)) * VECTOR_BYTES
        return Vectors(places[:, order], offsets)

    def chunk_places(self, slots: Slots, is_used: NDArray[np.bool_]) -> Places:
        return self.arena.places(slots)


class NarrowForm(ProgramForm):
    """A vector is read in place if its elements are neighbours, and is gathered first if not."""

    name = "narrow"
    slot_bytes = 4

    def vectors(self, operands: Slots, cycles: float) -> Vectors:
        lanes = self._cheapest_lanes(operands, cycles)
        is_used = lanes != SPARE
        filled = np.where(is_used, lanes, lanes[:, :1])
        places = self._vector_places(operands[:, filled], is_used)
        offsets = np.empty(operands.shape[1], np.int64)
        offsets[lanes[is_used]] = 4 * np.flatnonzero(is_used)
        return Vectors(places, offsets)

    def chunk_places(self, slots: Slots, is_used: NDArray[np.bool_]) -> Places:
        return self._vector_places(slots, is_used)[:, None]

    def _add_gather(self, operation: str, sources: Places, cycles: int) -> int:
        out = self.arena.take(len(sources))
        fields = GatherVectors(len(sources), out, sources)
        self.assembler.add(operation, fields, len(sources) * cycles)
        return out

    def _cheapest_lanes(self, operands: Slots, cycles: float) -> Indices:
        """(vectors, LANES): the element in each lane."""
        count = operands.shape[1]
        varying = operands[operands.max(axis=1) >= 0]
        if count == 1 or not len(varying):
            return in_vectors(np.arange(count), np.zeros(count - 1, bool))
        places = self._places_of_variables(varying)
        least = -(-count // LANES) * cycles

        best_cost = np.inf
        for order in _orders(places):
            ordered = places[:, order]
            jumps = (ordered[:, 1:] - ordered[:, :-1] != 4) & (ordered[:, 1:] != ordered[:, :-1])
            has_runs = 2 * jumps.sum(axis=1) <= count
            cuts = jumps[has_runs].any(axis=0)
            for choice in [cuts, np.zeros_like(cuts)] if cuts.any() else [cuts]:
                lanes = in_vectors(order, choice)
                cost = len(lanes) * cycles + _gather_cycles(places, lanes)
                if cost < best_cost:
                    best, best_cost = lanes, cost
                if best_cost <= least + _GATHER_CYCLES:
                    return best
        return best

    def _places_of_variables(self, slots: Slots) -> Places:
        """Like `arena.places`, but a constant is only marked by a negative number."""
        places = np.full(slots.shape, -VECTOR_BYTES)
        is_variable = slots >= 0
        places[is_variable] = self.arena.places(slots[is_variable])
        return places

    def _vector_places(self, slots: Slots, is_used: NDArray[np.bool_]) -> Places:
        """The place of each vector of (..., LANES) slots. Spare lanes must repeat a used one."""
        places = self._places_of_variables(slots)
        result = places[..., 0].copy()
        is_constant = slots.max(axis=-1) < 0
        if is_constant.any():
            result[is_constant] = self.arena.constant_vectors(slots[is_constant])
        is_scattered = ~_is_in_place(places, is_used) & ~is_constant
        if is_scattered.any():
            result[is_scattered] = self._gather_distinct(self.arena.places(slots[is_scattered]))
        return result

    def _gather_distinct(self, sources: Places) -> Places:
        numbers: dict[bytes, int] = {}
        which = np.array([numbers.setdefault(key, len(numbers)) for key in _keys(sources)])
        distinct = np.empty((len(numbers), LANES), np.int64)
        distinct[which] = sources

        places = np.empty(len(distinct), np.int64)
        is_splat = (distinct == distinct[:, :1]).all(axis=1)
        is_left = ~is_splat
        blocks = _blocks_to_transpose(distinct, np.flatnonzero(is_left))
        if len(blocks):
            out = self.arena.take(blocks.size)
            fields = GatherVectors(blocks.size, out, distinct[blocks[:, 0]])
            self.assembler.add("transpose", fields, blocks.size * _TRANSPOSE_CYCLES)
            is_used = blocks != SPARE
            places[blocks[is_used]] = out + np.flatnonzero(is_used) * VECTOR_BYTES
            is_left[blocks[is_used]] = False
        for operation, chosen, table, cycles in [
            ("splat", is_splat, distinct[:, 0], _SPLAT_CYCLES),
            ("gather", is_left, distinct, _GATHER_CYCLES),
        ]:
            if chosen.any():
                out = self._add_gather(operation, table[chosen], cycles)
                places[chosen] = out + np.arange(chosen.sum()) * VECTOR_BYTES
        result: Places = places[which]
        return result


def in_vectors(elements: Indices, cuts: NDArray[np.bool_]) -> Indices:
    """(vectors, LANES) elements, with a new vector after each element where `cuts` holds."""
    bounds = np.concatenate([[0], np.flatnonzero(cuts) + 1, [len(elements)]])
    lengths = bounds[1:] - bounds[:-1]
    padding = -lengths % LANES
    padding_before = np.cumsum(padding) - padding
    lanes = np.full(len(elements) + padding.sum(), SPARE)
    lanes[np.arange(len(elements)) + np.repeat(padding_before, lengths)] = elements
    return lanes.reshape(-1, LANES)


def _blocks_to_transpose(sources: Places, candidates: Indices) -> Indices:
    """(blocks, LANES) of the candidates, in which each vector's lanes lie just after the last's.

    A constant may stay where it is, since it fills a whole vector.
    """
    if len(candidates) * _GATHER_CYCLES <= LANES * _TRANSPOSE_CYCLES:
        return np.empty((0, LANES), np.int64)
    own = sources[candidates]
    starts = own.max(axis=1)
    patterns = np.where(own < 0, own - starts.max(), own - starts[:, None])
    order = np.lexsort((starts, *patterns.T))
    steps = np.diff(own[order], axis=0)
    follows = (steps == np.where(own[order[1:]] < 0, 0, 4)).all(axis=1)
    blocks = in_vectors(candidates[order], ~follows)
    pays = (blocks != SPARE).sum(axis=1) * _GATHER_CYCLES > LANES * _TRANSPOSE_CYCLES
    return np.asarray(blocks[pays])


def _orders(places: Places) -> Iterator[Indices]:
    """The orders that are worth trying: as given, and as the first, middle and last operand lie."""
    yield np.arange(places.shape[1])
    for operand in np.unique(np.linspace(0, len(places) - 1, _MOST_ORDERS).astype(int)):
        if (places[operand, 1:] < places[operand, :-1]).any():
            yield np.argsort(places[operand], kind="stable")


def _is_in_place(places: Places, is_used: NDArray[np.bool_]) -> NDArray[np.bool_]:
    are_neighbours = (places - places[..., :1] == _LANE_OFFSETS) | ~is_used
    return np.asarray(are_neighbours.all(axis=-1))


def _keys(vectors: Places) -> list[bytes]:
    keys: list[bytes] = np.ascontiguousarray(vectors).view(f"V{8 * LANES}").ravel().tolist()
    return keys


def _gather_cycles(places: Places, lanes: Indices) -> int:
    is_used = lanes != SPARE
    vectors = places[:, np.where(is_used, lanes, lanes[:, :1])]
    scattered = vectors[~_is_in_place(vectors, is_used)]
    if not len(scattered):
        return 0
    is_splat = (scattered == scattered[:, :1]).all(axis=1)
    splats = len(set(scattered[is_splat, 0].tolist()))
    return splats * _SPLAT_CYCLES + len(set(_keys(scattered[~is_splat]))) * _GATHER_CYCLES
