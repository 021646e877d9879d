"""Products, reductions and look-ups of tensors."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from rnncell.cpu.slots.building.builder import Reduction
from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.values.arithmetic import cast, require, where
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import (
    GraphTensor,
    as_tensors,
    begin_operation,
    computed,
    constant,
    positions,
)

_MULTIPLY_ADDS_PER_ELEMENT = 64  # numpy does about this many in the time that it copies an element


def matmul(a: GraphTensor, b: GraphTensor, bias: GraphTensor | None = None) -> GraphTensor:
    """a (..., rows, depth) @ b (..., depth, columns) + bias. The leading axes broadcast."""
    _, dtype = as_tensors([a, b])
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] != b.shape[-2]:
        raise NotTraceable(f"it cannot multiply the shapes {a.shape} and {b.shape}")
    if 0 in shape or (a.is_constant and b.is_constant):
        begin_operation([*shape, 1 + a.shape[-1] // _MULTIPLY_ADDS_PER_ELEMENT], [])
        product = constant(np.zeros(shape) if 0 in shape else a.known() @ b.known(), dtype)
    elif dtype.kind != "f":
        raise NotTraceable(f"it is not compiled for {dtype}")
    else:
        begin_operation(shape, [a, b])
        product = GraphTensor(current().builder.matmul(a.data, b.data), dtype)
    return product if bias is None else product + bias


def reduce(
    function: Reduction, x: GraphTensor, axes: Sequence[int] = (-1,), keepdims: bool = False
) -> GraphTensor:
    axes = normalize_axis_tuple(tuple(axes), x.ndim)
    begin_operation(x.shape, [x])
    if not isinstance(x.data, SlotTensor):
        start = {"initial": _identity(function, x.dtype)}
        return constant(
            getattr(np, function).reduce(x.data, axes, keepdims=keepdims, **start), x.dtype
        )

    builder = x.data.builder
    if x.is_integer and function == "add":  # no partial sum is larger than this
        computed(builder.reduce("add", builder.apply("abs", x.data), axes), np.int64)
    # A partial product of integers that is too large either stays so, or becomes exactly 0.
    return computed(builder.reduce(function, x.data, axes, keepdims), x.dtype)


def mean(x: GraphTensor, axes: Sequence[int], keepdims: bool = True) -> GraphTensor:
    if not x.size or x.dtype.kind != "f":
        raise NotTraceable("a mean is compiled only for floats, and at least one of them")
    total = reduce("add", x, axes, keepdims)
    return total * (total.size / x.size)


def look_up(table: GraphTensor, ids: GraphTensor) -> GraphTensor:
    """table[ids]. A negative id counts from the end, and one outside the table fails its run."""
    if ids.is_constant:
        return table.take(ids.known(), 0)
    entries = table.shape[0]
    begin_operation([*ids.shape, *table.shape[1:]], [ids])
    if table.is_constant:
        _require_ids(ids, entries)
        known = GraphTensor(table.exact(), table.dtype).known()
        return GraphTensor(current().builder.lookup(known, ids.data), table.dtype)
    candidates = table.reshape(entries, math.prod(table.shape[1:])).mT
    rows = choose(candidates, from_zero(ids, entries)[..., None])
    return rows.reshape(*ids.shape, *table.shape[1:])


def from_zero(ids: GraphTensor, size: int) -> GraphTensor:
    """Checked ids, with the negative ones counted from the end."""
    ids = cast(ids, np.int64)
    _require_ids(ids, size)
    return where(ids < 0, ids + size, ids)


def _require_ids(ids: GraphTensor, size: int) -> None:
    ids = cast(ids, np.int64)
    fits = (ids >= -size) & (ids < size)
    require(fits, f"its ids must be from {-size} to {size - 1}", is_bad_input=True)


def choose(candidates: GraphTensor, picks: GraphTensor) -> GraphTensor:
    """candidates[..., picks], for each place of the shape that their leading axes broadcast to."""
    size = candidates.shape[-1]
    if picks.is_constant:
        shape = np.broadcast_shapes(candidates.shape[:-1], picks.shape)
        candidates.allocate(shape)
        indices = np.broadcast_to(picks.known(), shape)[..., None]
        return candidates.moved(
            lambda all_: np.take_along_axis(np.broadcast_to(all_, (*shape, size)), indices, -1)
        )[..., 0]
    # Not a product with a one-hot row, which would let in NaN from the other candidates.
    is_picked = picks[..., None].equals(positions(size))
    return reduce("add", where(is_picked, candidates, 0))


def _identity(function: Reduction, dtype: np.dtype[np.generic]) -> float:
    if function in ("add", "multiply"):
        return int(function == "multiply")
    lowest, highest = -math.inf, math.inf
    if dtype.kind == "b":
        lowest, highest = False, True
    elif dtype.kind != "f":
        info = np.iinfo(dtype.name)
        lowest, highest = info.min, info.max
    return lowest if function == "maximum" else highest
