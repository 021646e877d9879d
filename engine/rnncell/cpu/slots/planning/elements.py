"""Lays out the nodes that work element by element: maps, folds and look-ups."""

import numpy as np

from rnncell.cpu.emit.host import VECTOR_BYTES
from rnncell.cpu.runtime.alignment import ceil_div
from rnncell.cpu.slots.building.nodes import SlotFold, SlotLookup, SlotMap
from rnncell.cpu.slots.kernels.functions import FUNCTIONS
from rnncell.cpu.slots.kernels.instructions import (
    FOLDED_TOGETHER,
    FoldVectors,
    LookUpRows,
    MapVectors,
)
from rnncell.cpu.slots.planning.forms import ProgramForm


def lay_out_map(form: ProgramForm, node: SlotMap) -> None:
    cycles = FUNCTIONS[node.function].cycles + len(node.operands)
    operands, offsets = form.vectors(node.operands, cycles)
    count = operands.shape[1]
    out = form.arena.take_over(operands, node.out)
    if out is None:
        out = form.arena.take(count, node.out)
    form.arena.assign(node.out, out + offsets)
    form.assembler.add(f"map_{node.function}", MapVectors(count, out, operands.T), count * cycles)


def lay_out_fold(form: ProgramForm, node: SlotFold) -> None:
    arity, terms, _ = node.operands.shape
    cycles = arity * terms
    operands, offsets = form.vectors(node.operands.reshape(arity * terms, -1), cycles)
    blocks = ceil_div(operands.shape[1], FOLDED_TOGETHER)
    count = blocks * FOLDED_TOGETHER
    filled = operands[:, np.minimum(np.arange(count), operands.shape[1] - 1)]
    table = filled.reshape(arity, terms, blocks, FOLDED_TOGETHER).transpose(2, 1, 3, 0)
    out = form.arena.take(count, node.out)
    form.arena.assign(node.out, out + offsets)
    fields = FoldVectors(blocks, terms, out, table)
    form.assembler.add(f"fold_{node.function}", fields, count * cycles)


def lay_out_lookup(form: ProgramForm, node: SlotLookup) -> None:
    entries, columns = node.table.shape
    with_nan = np.concatenate([node.table, np.full((1, columns), np.nan, np.float32)])
    nbytes = node.out.size * form.slot_bytes
    ids = form.arena.places(node.ids)
    out = form.arena.take(ceil_div(nbytes, VECTOR_BYTES), node.out)
    form.arena.assign(node.out.ravel(), out + np.arange(0, nbytes, form.slot_bytes))
    table = form.assembler.weights_at(with_nan)
    fields = LookUpRows(len(ids), entries, columns, table, out, ids)
    form.assembler.add(f"{form.name}_lookup", fields, nbytes // 4)
