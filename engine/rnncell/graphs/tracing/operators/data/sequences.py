"""Sequences of tensors, in which exported loops collect their results. They are Python lists."""

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.data.shapes import cut
from rnncell.graphs.tracing.operators.registry import Tensors, operator
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, concatenate, constant, stack


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> Tensors:
    del dtype  # the tensors that are put in have it
    return []


@operator("SequenceConstruct")
def construct(*tensors: GraphTensor) -> Tensors:
    return list(tensors)


@operator("SequenceLength")
def length(sequence: Tensors) -> GraphTensor:
    return constant(len(sequence), np.int64)


@operator("SequenceAt")
def at(sequence: Tensors, position: int) -> GraphTensor:
    return sequence[position]


@operator("SequenceInsert")
def insert(sequence: Tensors, tensor: GraphTensor, position: int | None = None) -> Tensors:
    position = len(sequence) if position is None else position
    if abs(position) > len(sequence):
        raise NotTraceable(f"position {position} is outside a sequence of {len(sequence)}")
    current().allowance.allocate([len(sequence)], is_constant=True)
    return [*sequence[:position], tensor, *sequence[position:]]


@operator("SequenceErase")
def erase(sequence: Tensors, position: int = -1) -> Tensors:
    current().allowance.allocate([len(sequence)], is_constant=True)
    rest = list(sequence)
    del rest[position]
    return rest


@operator("SplitToSequence")
def split_to_sequence(
    x: GraphTensor, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    if split is not None and split.ndim:
        current().allowance.step(split.size)
        return cut(x, split.tolist(), axis)
    size = 1 if split is None else int(split)
    count, rest = divmod(x.shape[axis], size)
    current().allowance.step(abs(count))
    if split is None and not keepdims:
        return [x.along(axis, index) for index in range(count)]
    return cut(x, [size] * count + [rest] * (rest > 0), axis)


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> GraphTensor:
    return stack(sequence, axis) if new_axis else concatenate(sequence, axis)
