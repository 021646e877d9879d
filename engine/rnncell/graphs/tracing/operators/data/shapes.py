"""Operators that rearrange elements by shapes alone."""

import math
from itertools import accumulate, pairwise

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Call, Ints, Value, one_of, operator
from rnncell.graphs.tracing.values.arithmetic import where
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, concatenate, constant, pad


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Dropout")
def dropout(
    x: GraphTensor, ratio: float = 0.5, training_mode: int = 0, *, seed: int | None = None
) -> GraphTensor:
    del seed  # nothing is drawn
    if training_mode and ratio:
        raise NotTraceable("in training mode it is random")
    return x


@operator("Reshape")
def reshape(x: GraphTensor, shape: Ints, *, allowzero: int = 0) -> GraphTensor:
    if not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(*shape)


@operator("Flatten")
def flatten(x: GraphTensor, *, axis: int = 1) -> GraphTensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: GraphTensor, axes: Ints | None = None) -> GraphTensor:
    return x.moved(lambda elements: elements.squeeze(tuple(axes) if axes else None))


@operator("Unsqueeze")
def unsqueeze(x: GraphTensor, axes: Ints) -> GraphTensor:
    return x.moved(lambda elements: np.expand_dims(elements, tuple(axes)))


@operator("Transpose")
def transpose(x: GraphTensor, *, perm: Ints | None = None) -> GraphTensor:
    return x.moved(lambda elements: elements.transpose(perm))


@operator("Expand")
def expand(x: GraphTensor, shape: Ints) -> GraphTensor:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    wanted = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return x.broadcast_to(
        [size if new == 1 else new for size, new in zip(own, wanted, strict=True)]
    )


@operator("Tile")
def tile(x: GraphTensor, repeats: Ints) -> GraphTensor:
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = x.reshape(*(each for size in x.shape for each in (1, size)))
    repeated = spaced.broadcast_to([each for pair in pairs for each in pair])
    return repeated.reshape(*map(math.prod, pairs))


@operator("Concat")
def concat(*parts: GraphTensor, axis: int) -> GraphTensor:
    return concatenate(parts, axis)


@operator("Split")
def split_up(
    x: GraphTensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    call: Call,
) -> tuple[GraphTensor, ...]:
    count = len(call.node.outputs)
    one_of("num_outputs", num_outputs, None, count)
    if not split:
        size = -(-x.shape[axis] // count)
        split = [size] * (count - 1) + [x.shape[axis] - size * (count - 1)]
    return tuple(cut(x, split, axis))


def cut(x: GraphTensor, sizes: Ints, axis: int) -> list[GraphTensor]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise NotTraceable(f"its parts do not add up to the axis, which has {x.shape[axis]}")
    bounds = pairwise(accumulate(sizes, initial=0))
    return [x.along(axis, slice(start, end)) for start, end in bounds]


@operator("Slice")
def slice_(
    x: GraphTensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> GraphTensor:
    axes = axes or range(len(starts))
    steps = steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step < 0:
            # From before the first element, ONNX starts at it, where Python would take nothing.
            start = max(start, -x.shape[axis])
            if end in (2**31 - 1, 2**63 - 1):
                raise NotTraceable(
                    "runtimes disagree on where a backward slice to the maximum ends"
                )
        x = x.along(axis, slice(start, end, step))
    return x


@operator("Pad")
def pad_axes(
    x: GraphTensor,
    pads: Ints,
    constant_value: GraphTensor | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
    value: float = 0,
) -> GraphTensor:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    fill = constant(value, x.dtype) if constant_value is None else constant_value.reshape()
    axes = range(x.ndim) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        # Negative pads cut, and that comes first.
        size = x.shape[axis]
        if min(before, 0) + min(after, 0) < -size:
            raise NotTraceable("it cuts off more than there is")
        x = x.along(axis, slice(max(-before, 0), size + min(after, 0)))
        widths = (max(before, 0), max(after, 0))
        if mode == "constant":
            x = pad(x, axis, *widths, fill)
        elif any(widths):
            x = _pad_from_within(x, axis, widths, mode)
    return x


def _pad_from_within(x: GraphTensor, axis: int, widths: tuple[int, int], mode: str) -> GraphTensor:
    size = x.shape[axis]
    if mode == "reflect" and max(widths) >= size:
        raise NotTraceable("it reflects more than the axis holds")
    x.allocate([size + sum(widths)])
    positions = np.pad(np.arange(size), widths, mode)  # type: ignore[call-overload]
    return x.take(positions, axis)


@operator("Trilu")
def trilu(x: GraphTensor, k: int = 0, *, upper: int = 1) -> GraphTensor:
    rows, columns = (constant(np.arange(size), np.int64) for size in x.shape[-2:])
    diagonals = columns - rows[:, None]
    return where(diagonals >= k if upper else diagonals <= k, x, 0)


@operator("DepthToSpace")
def depth_to_space(x: GraphTensor, *, blocksize: int, mode: str = "DCR") -> GraphTensor:
    one_of("mode", mode, "DCR", "CRD")
    batch, _, height, width = x.shape
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, -1, height, width).moveaxis(3, 1)
    else:
        blocks = x.reshape(batch, -1, blocksize, blocksize, height, width)
    spread = blocks.transpose(0, 1, 4, 2, 5, 3)
    return spread.reshape(batch, -1, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: GraphTensor, *, blocksize: int, mode: str = "DCR") -> GraphTensor:
    one_of("mode", mode, "DCR", "CRD")
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    spread = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = spread.transpose(0, 1, 3, 5, 2, 4)
    if mode == "DCR":
        blocks = blocks.moveaxis(1, 3)
    return blocks.reshape(batch, -1, height, width)


@operator("Compress")
def compress(x: GraphTensor, condition: Array, *, axis: int | None = None) -> GraphTensor:
    kept = np.flatnonzero(condition)
    return x.reshape(-1).take(kept, 0) if axis is None else x.take(kept, axis)
