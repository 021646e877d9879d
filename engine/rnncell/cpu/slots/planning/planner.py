"""Turns a computation into the code, weights and constants of each form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import CPU, LANES, VECTOR_BYTES
from rnncell.cpu.runtime.alignment import Bytes, allocate
from rnncell.cpu.slots.building.nodes import (
    Computation,
    Float32s,
    SlotFold,
    SlotLookup,
    SlotMap,
    SlotPairProduct,
    SlotProduct,
)
from rnncell.cpu.slots.planning.arena import SlotArena
from rnncell.cpu.slots.planning.boundary import Boundary, lay_out_load, lay_out_outputs
from rnncell.cpu.slots.planning.elements import lay_out_fold, lay_out_lookup, lay_out_map
from rnncell.cpu.slots.planning.forms import NarrowForm, ProgramForm, WideForm
from rnncell.cpu.slots.planning.products import lay_out_pair, lay_out_product

# Bytes that reach a core in a cycle, from its own cache and from further away.
_L2_RATE = 64
_L3_RATE = 32
_LARGEST_WIDE_ARENA = 32 << 20  # past this the caches no longer help, and each thread holds one


@dataclass(frozen=True)
class FormPlan:
    code: NDArray[np.int32]
    weights: Bytes
    constants: Float32s
    slot_bytes: int  # of the arena, from offset 0 on
    cycles: float

    @property
    def nbytes(self) -> int:
        return self.code.nbytes + self.weights.nbytes + self.constants.nbytes

    @property
    def arena_bytes(self) -> int:
        # A vector that is read from the last slot on goes past it.
        return self.constants.nbytes + self.slot_bytes + VECTOR_BYTES

    def new_arena(self) -> Bytes:
        """An arena from offset 0 on. Its constants lie before it, in the same allocation."""
        memory = allocate(self.arena_bytes)
        memory[: self.constants.nbytes] = self.constants.view(np.uint8)
        memory[self.constants.nbytes :] = 0
        return memory[self.constants.nbytes :]


@dataclass(frozen=True)
class SlotPlan:
    narrow: FormPlan
    wide: FormPlan | None  # if it is ever the faster one
    least_wide: int  # the fewest runs that are faster as a group than one by one


def plan(computation: Computation, states: Mapping[str, str]) -> SlotPlan:
    boundary = Boundary(computation, states)
    narrow = _plan_form(NarrowForm, computation, boundary)
    wide = _plan_form(WideForm, computation, boundary)
    least_wide = _least_wide(narrow, wide)
    if least_wide > LANES or wide.arena_bytes > _LARGEST_WIDE_ARENA:
        return SlotPlan(narrow, None, LANES + 1)
    return SlotPlan(narrow, wide, least_wide)


def _least_wide(narrow: FormPlan, wide: FormPlan) -> int:
    return max(2, math.ceil(wide.cycles / narrow.cycles))


def _plan_form(kind: type[ProgramForm], computation: Computation, boundary: Boundary) -> FormPlan:
    form = kind(SlotArena(computation, boundary.last_use))
    for number, node in enumerate([*computation.nodes, None]):
        if number in boundary.loads:
            lay_out_load(form, boundary.loads[number])
        match node:
            case SlotMap():
                lay_out_map(form, node)
            case SlotFold():
                lay_out_fold(form, node)
            case SlotProduct():
                lay_out_product(form, node)
            case SlotPairProduct():
                lay_out_pair(form, node)
            case SlotLookup():
                lay_out_lookup(form, node)
            case None:
                lay_out_outputs(form, boundary)
        form.arena.finish_node()

    assembler = form.assembler
    rate = _L2_RATE if assembler.weight_bytes <= CPU.l2_bytes else _L3_RATE
    reading = assembler.weight_bytes / rate
    # Most of the shorter of the two hides behind the longer.
    cycles = 1 + max(assembler.cycles, reading) + min(assembler.cycles, reading) / 4
    constants = form.arena.constants()
    return FormPlan(assembler.code(), assembler.weights(), constants, form.arena.nbytes, cycles)
