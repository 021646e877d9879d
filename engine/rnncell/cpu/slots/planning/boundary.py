"""Lays out the moves between the callers' tensors and the arena.

A program numbers its tensors: the inputs, and then the outputs. An input's elements are loaded
just before they are first read. Outputs are stored last, so a state may be changed in place.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnncell.cpu.emit.host import LANES, VECTOR_BYTES
from rnncell.cpu.slots.building.nodes import Computation
from rnncell.cpu.slots.building.tensor import Slots
from rnncell.cpu.slots.kernels.instructions import CopySpans, MoveChunks
from rnncell.cpu.slots.planning.forms import SPARE, Indices, ProgramForm, in_vectors

_SHORTEST_SPAN = 32  # elements; fewer are not worth a call of memmove
_NONE = -1


class Chunks(NamedTuple):
    """Pieces of the callers' tensors, each of at most a vector of neighbouring elements."""

    records: Indices  # (chunks, 3), as in `MoveChunks`
    slots: Slots  # (chunks, LANES); past a chunk's length they repeat its first

    def only(self, chosen: Indices) -> Chunks:
        return Chunks(self.records[chosen], self.slots[chosen])


def _chunks_of(tensor: int, slots: Slots, elements: Indices) -> Chunks:
    lanes = in_vectors(elements, np.diff(elements) != 1)
    is_used = lanes != SPARE
    records = np.array([np.full(len(lanes), tensor), 4 * lanes[:, 0], is_used.sum(axis=1)]).T
    return Chunks(records, slots[np.where(is_used, lanes, lanes[:, :1])])


def _joined(parts: list[Chunks]) -> Chunks:
    records = [np.empty((0, 3), np.int64), *(part.records for part in parts)]
    slots = [np.empty((0, LANES), np.int32), *(part.slots for part in parts)]
    return Chunks(np.concatenate(records), np.concatenate(slots))


class Boundary:
    """What both forms move.

    `loads` has the chunks to load before the node of each number; the stores count as the last
    node. `spans` go from inputs straight to outputs, and `stores` are the outputs' other elements.
    """

    def __init__(self, computation: Computation, states: Mapping[str, str]) -> None:
        inputs = [slots.ravel() for slots in computation.inputs.values()]
        self._tensor_of = computation.for_each_slot(_NONE)
        self._element_of = computation.for_each_slot(0)
        for tensor, slots in enumerate(inputs):
            self._tensor_of[slots] = tensor
            self._element_of[slots] = np.arange(len(slots))
        numbers = {name: tensor for tensor, name in enumerate(computation.inputs)}
        self._state_before = {output: numbers[name] for name, output in states.items()}

        self.spans: list[list[int]] = []
        stores = []
        # Other outputs may copy from a state, so they come before the states change.
        outputs = list(enumerate(computation.outputs.items(), len(inputs)))
        outputs.sort(key=lambda output: output[1][0] in self._state_before)
        for tensor, (name, slots) in outputs:
            rest = self._take_spans(tensor, name, slots.ravel())
            stores.append(_chunks_of(tensor, slots.ravel(), rest))
        self.stores = _joined(stores)

        chunks = _joined([_chunks_of(n, s, np.arange(len(s))) for n, s in enumerate(inputs)])
        readers = [*(node.reads for node in computation.nodes), self.stores.slots]
        self.last_use = computation.for_each_slot(0)
        first_use = computation.for_each_slot(len(readers))
        for number, slots in enumerate(readers):
            self.last_use[slots] = number
        for number, slots in reversed(list(enumerate(readers))):
            first_use[slots] = number
        needed_at = first_use[chunks.slots].min(axis=1)
        self.loads = {
            number: chunks.only(np.flatnonzero(needed_at == number))
            for number in np.unique(needed_at).tolist()
        }

    def _take_spans(self, tensor: int, name: str, slots: Slots) -> Indices:
        """Note where an output only repeats an input, and return its other elements."""
        sources = self._tensor_of[slots]
        elements = self._element_of[slots]
        cuts = np.flatnonzero((np.diff(sources) != 0) | (np.diff(elements) != 1)) + 1
        bounds = np.concatenate([[0], cuts, [len(slots)]])
        is_left = np.ones(len(slots), bool)
        for span in np.flatnonzero(np.diff(bounds) >= _SHORTEST_SPAN):
            start, end = bounds[span : span + 2]
            source, first = sources[start], elements[start]
            if self._is_safe(name, source, shift=first - start):
                self.spans.append([source, 4 * first, tensor, 4 * start, 4 * (end - start)])
                is_left[start:end] = False
        return np.flatnonzero(is_left)

    def _is_safe(self, output: str, source: int, shift: int) -> bool:
        """Whether no earlier span can have overwritten the source, if states change in place."""
        if output not in self._state_before or source not in self._state_before.values():
            return True
        return source == self._state_before[output] and shift >= 0


def _move_cycles(form: ProgramForm, chunks: Chunks) -> int:
    return len(chunks.records) * (3 + form.slot_bytes)


def lay_out_load(form: ProgramForm, chunks: Chunks) -> None:
    count = len(chunks.records)
    vectors = count * LANES * form.slot_bytes // VECTOR_BYTES
    start = form.arena.take(vectors, chunks.slots)
    places = start + form.slot_bytes * np.arange(count * LANES).reshape(count, LANES)
    is_used = np.arange(LANES) < chunks.records[:, 2:]
    form.arena.assign(chunks.slots[is_used], places[is_used])
    fields = MoveChunks(count, chunks.records, start + VECTOR_BYTES * np.arange(vectors))
    form.assembler.add(f"{form.name}_load", fields, _move_cycles(form, chunks))


def lay_out_outputs(form: ProgramForm, boundary: Boundary) -> None:
    if boundary.spans:
        spans = np.array(boundary.spans)
        cycles = spans[:, 4].sum() / 32 * form.slot_bytes / 4
        form.assembler.add("copy_spans", CopySpans(len(spans), spans), cycles)
    chunks = boundary.stores
    if len(chunks.records):
        places = form.chunk_places(chunks.slots, np.arange(LANES) < chunks.records[:, 2:])
        fields = MoveChunks(len(places), chunks.records, places)
        form.assembler.add(f"{form.name}_store", fields, _move_cycles(form, chunks))
