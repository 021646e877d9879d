"""Operators that pick or place elements by index.

Indices that are known while tracing only move slots. Those that come at run time are checked by
the program, and then read a table or choose among candidates.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import one_of, operator
from rnncell.graphs.tracing.values.algebra import choose, from_zero, look_up, reduce
from rnncell.graphs.tracing.values.arithmetic import (
    cast,
    maximum,
    minimum,
    require_lengths,
    require_no_nan,
    where,
)
from rnncell.graphs.tracing.values.tensors import (
    Array,
    GraphTensor,
    concatenate,
    constant,
    positions,
)

_REDUCTIONS: dict[str, Callable[[GraphTensor, GraphTensor], GraphTensor]] = {
    "none": lambda _, update: update,
    "add": lambda old, update: old + update,
    "mul": lambda old, update: old * update,
    "max": maximum,
    "min": minimum,
}


@operator("Gather")
def gather(x: GraphTensor, indices: GraphTensor, *, axis: int = 0) -> GraphTensor:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.is_constant:
        return x.take(indices.known(), axis)
    rows = look_up(x.moveaxis(axis, 0), indices)
    return rows.moveaxis(range(indices.ndim), range(axis, axis + indices.ndim))


@operator("GatherElements")
def gather_elements(x: GraphTensor, indices: GraphTensor, *, axis: int = 0) -> GraphTensor:
    axis = normalize_axis_index(axis, x.ndim)
    covered = [slice(size) for size in indices.shape]
    covered[axis] = slice(None)
    candidates = x[tuple(covered)].moveaxis(axis, -1)[..., None, :]
    picks = from_zero(indices, x.shape[axis]).moveaxis(axis, -1)
    return choose(candidates, picks).moveaxis(-1, axis)


@operator("GatherND")
def gather_nd(x: GraphTensor, indices: GraphTensor, *, batch_dims: int = 0) -> GraphTensor:
    end = batch_dims + indices.shape[-1]
    rows = _row_numbers(indices, x.shape[batch_dims:end])
    batch = x.shape[:batch_dims]
    if batch_dims:
        if indices.shape[:batch_dims] != batch:
            raise NotTraceable("its data and indices have different batch sizes")
        firsts = positions(math.prod(batch)) * math.prod(x.shape[batch_dims:end])
        rows = rows + firsts.reshape(*batch, *[1] * (rows.ndim - batch_dims))
    return look_up(x.reshape(math.prod(x.shape[:end]), *x.shape[end:]), rows)


@operator("ScatterND")
def scatter_nd(
    x: GraphTensor, indices: GraphTensor, updates: GraphTensor, *, reduction: str = "none"
) -> GraphTensor:
    depth = indices.shape[-1]
    if updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise NotTraceable(f"its updates have the shape {updates.shape}, which does not fit")
    rows = _row_numbers(indices, x.shape[:depth]).reshape(-1)
    width = math.prod(x.shape[depth:])
    table = x.reshape(math.prod(x.shape[:depth]), width)
    return _scatter(table, rows, updates.reshape(rows.size, width), reduction).reshape(*x.shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: GraphTensor,
    indices: GraphTensor,
    updates: GraphTensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> GraphTensor:
    axis = normalize_axis_index(axis, x.ndim)
    covered = [slice(size) for size in indices.shape]
    covered[axis] = slice(1)
    firsts = positions(x.size).reshape(*x.shape)[tuple(covered)]
    stride = math.prod(x.shape[axis + 1 :])
    rows = (firsts + from_zero(indices, x.shape[axis]) * stride).reshape(-1)
    table = _scatter(x.reshape(-1, 1), rows, updates.reshape(rows.size, 1), reduction)
    return table.reshape(*x.shape)


@operator("OneHot")
def one_hot(
    indices: GraphTensor, depth: int, values: GraphTensor, *, axis: int = -1
) -> GraphTensor:
    """An index outside the depth is no error here: it gives a row with nothing on."""
    ids = cast(indices, np.int64)
    ids = where(ids < 0, ids + depth, ids)
    return where(ids[..., None].equals(positions(depth)), values[1], values[0]).moveaxis(-1, axis)


@operator("ReverseSequence")
def reverse_sequence(
    x: GraphTensor, sequence_lens: GraphTensor, *, batch_axis: int = 1, time_axis: int = 0
) -> GraphTensor:
    steps = x.shape[time_axis]
    require_lengths(sequence_lens, steps)
    lengths = sequence_lens[:, None]
    times = positions(steps)
    sources = where(times < lengths, lengths - 1 - times, times)  # (batch, time)
    candidates = x.moveaxis([batch_axis, time_axis], [-2, -1])[..., None, :]
    return choose(candidates, sources).moveaxis([-2, -1], [batch_axis, time_axis])


@operator("TopK")
def top_k(
    x: GraphTensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[GraphTensor, GraphTensor]:
    """Of equal values, the one with the lower index comes first."""
    one_of("sorted", sorted, 1)  # otherwise the order is the runtime's own
    x = x.moveaxis(axis, -1)
    size = x.shape[-1]
    if not 0 <= k <= size:
        raise NotTraceable(f"it takes {k} of {size} elements")
    require_no_nan(x)
    own = x[..., :, None]
    other = x[..., None, :]
    is_earlier = positions(size) < positions(size)[:, None]
    is_ahead = (other > own if largest else other < own) | (other.equals(own) & is_earlier)
    ranks = reduce("add", cast(is_ahead, np.int64))
    is_picked = ranks[..., None, :].equals(positions(k)[:, None])  # (..., k, size)
    values = reduce("add", where(is_picked, other, 0))
    indices = reduce("maximum", where(is_picked, positions(size), 0))
    return values.moveaxis(-1, axis), indices.moveaxis(-1, axis)


def _row_numbers(indices: GraphTensor, sizes: tuple[int, ...]) -> GraphTensor:
    """Each tuple of indices along the last axis, as one index into those axes flattened."""
    if len(sizes) != indices.shape[-1]:
        raise NotTraceable("it has more indices than its data has axes")
    if indices.is_constant:  # at once, since exporters write an index for each element
        limits = np.array(sizes)
        known = indices.known()
        wrapped = np.where(known < 0, known + limits, known)
        return constant(np.ravel_multi_index(tuple(np.moveaxis(wrapped, -1, 0)), sizes), np.int64)
    rows = from_zero(indices[..., 0], sizes[0])
    for axis, size in enumerate(sizes[1:], 1):
        rows = rows * size + from_zero(indices[..., axis], size)
    return rows


def _scatter(
    table: GraphTensor, rows: GraphTensor, updates: GraphTensor, reduction: str
) -> GraphTensor:
    """table[rows[i]] takes in updates[i], for each i in order."""
    one_of("reduction", reduction, *_REDUCTIONS)
    combine = _REDUCTIONS[reduction]
    if not rows.is_constant:
        numbers = positions(table.shape[0])[:, None]
        for index in range(rows.size):
            table = where(numbers.equals(rows[index]), combine(table, updates[index]), table)
        return table

    waiting = np.arange(rows.size)
    while waiting.size:  # each round takes the first update that is left for each row
        targets, firsts = np.unique(rows.known()[waiting], return_index=True)
        new = combine(table.take(targets, 0), updates.take(waiting[firsts], 0))
        table = _with_rows(table, targets, new)
        waiting = np.delete(waiting, firsts)
    return table


def _with_rows(table: GraphTensor, targets: Array, new: GraphTensor) -> GraphTensor:
    count = table.shape[0]
    sources = np.arange(count)
    sources[targets] = count + np.arange(targets.size)
    return concatenate([table, new], 0).take(sources, 0)
