"""Records a batch of matrix products as nodes. Leading axes broadcast, as in numpy's matmul."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rnncell.cpu.slots.building.nodes import ZERO, Float32s, SlotNode, SlotPairProduct, SlotProduct
from rnncell.cpu.slots.building.recording import Recording
from rnncell.cpu.slots.building.tensor import Slots

Group = tuple[int, ...]  # the index of one matrix on the right side

_MOST_PAIRS = 64  # more products of run-time matrices than this are planned faster as one fold


def as_dots(recording: Recording, a: Slots, b: Slots) -> Slots:
    """One fold, for products whose results have little in common."""
    left = a[..., :, None, :]
    right = b.swapaxes(-1, -2)[..., None, :, :]
    *shape, depth = np.broadcast_shapes(left.shape, right.shape)
    count = math.prod(shape)
    recording.spend((2 * depth + 1) * count)
    if depth == 0:
        return np.full(shape, ZERO, np.int32)
    operands = np.moveaxis(np.stack(np.broadcast_arrays(left, right)), -1, 1)
    return recording.add_fold("dot", operands.reshape(2, depth, count)).reshape(shape)


def with_weights(recording: Recording, a: Slots, weights: ArrayLike, bias: ArrayLike) -> Slots:
    """`bias` is one row for each matrix of weights."""
    *groups, depth, columns = np.shape(weights)
    recording.spend_weights(math.prod(groups) * depth, columns)
    matrices: Float32s = np.asarray(weights, np.float32)
    biases = np.broadcast_to(np.asarray(bias, np.float32), (*groups, 1, columns))

    def node_for(rows: Slots, group: Group, out: Slots) -> SlotNode:
        return SlotProduct(rows, matrices[group], biases[group][0], out)

    return _each_matrix(recording, a, matrices.shape, node_for)


def of_pairs(recording: Recording, a: Slots, b: Slots) -> Slots:
    """Both sides are known only at run time."""
    if math.prod(b.shape[:-2]) > _MOST_PAIRS:
        return as_dots(recording, a, b)
    recording.spend(b.size)

    def node_for(rows: Slots, group: Group, out: Slots) -> SlotNode:
        return SlotPairProduct(rows, b[group], out)

    return _each_matrix(recording, a, b.shape, node_for)


def _each_matrix(
    recording: Recording,
    a: Slots,
    right_shape: tuple[int, ...],
    node_for: Callable[[Slots, Group, Slots], SlotNode],
) -> Slots:
    """Add a node for each matrix on the right side, with all the rows that share it."""
    *groups, depth, columns = right_shape
    batch = np.broadcast_shapes(a.shape[:-2], tuple(groups))
    recording.spend(math.prod(batch) * a.shape[-2] * (depth + columns))
    a = np.broadcast_to(a, batch + a.shape[-2:])
    out = np.empty((*a.shape[:-1], columns), np.int32)
    every = slice(None)
    for group in np.ndindex(*groups):
        own = [index if size > 1 else every for index, size in zip(group, groups, strict=True)]
        users: tuple[Any, ...] = (..., *own, every, every)
        rows = a[users].reshape(-1, depth)
        sums = recording.new_slots((len(rows), columns))
        recording.add(node_for(rows, group, sums))
        out[users] = sums.reshape(out[users].shape)
    return out
