"""Convolutions, each as one product of its windows for each group."""

import math

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.computing.spatial.windows import (
    Sliding,
    slidings,
    split_padding,
    windows,
)
from rnncell.graphs.tracing.operators.registry import Ints, one_of, operator
from rnncell.graphs.tracing.values.algebra import matmul
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, pad, positions


@operator("Conv")
def conv(
    x: GraphTensor,
    w: GraphTensor,
    bias: GraphTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> GraphTensor:
    one_of("kernel_shape", kernel_shape, None, list(w.shape[2:]))
    axes = slidings(x, w.shape[2:], strides, dilations, pads, auto_pad)
    return _with_bias(_convolve(x, w, [axis.sources() for axis in axes], group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: GraphTensor,
    w: GraphTensor,
    bias: GraphTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> GraphTensor:
    """A convolution that gives a block of `stride` outputs at each position, as more channels.

    Input i reaches output i * stride + tap * dilation. So the output at place `phase` of a block
    gets only the taps with tap * dilation % stride = phase, and no zeros are put between inputs.
    """
    one_of("kernel_shape", kernel_shape, None, list(w.shape[2:]))
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    axes = slidings(x, w.shape[2:], strides, dilations, pads)
    rank = len(axes)
    extras = output_padding or [0] * rank
    sizes = output_shape[-rank:] if output_shape else [None] * rank
    kept = [
        _kept_outputs(axis, extra, size, auto_pad)
        for axis, extra, size in zip(axes, extras, sizes, strict=True)
    ]

    # From (inputs, outputs of a group, *taps) to (outputs, *phases, inputs of a group, *shifts).
    channels = group * w.shape[1]
    w = w.reshape(group, -1, *w.shape[1:]).moveaxis(2, 1).reshape(channels, -1, *w.shape[2:])
    sources = []
    for index, (axis, outputs) in enumerate(zip(axes, kept, strict=True)):
        shifts, taps = _taps_by_phase(axis)
        place = index - rank
        w = pad(w, place, 0, 1).take(taps, place).moveaxis(place - 1, 1 + index)
        first = outputs.start // axis.stride
        blocks = positions(-(-outputs.stop // axis.stride) - first).known() + first
        x.allocate([blocks.size, shifts.size])
        sources.append(blocks[:, None] - shifts)

    y = _convolve(x, w.reshape(-1, *w.shape[1 + rank :]), sources, group)
    y = y.reshape(x.shape[0], channels, *(axis.stride for axis in axes), *y.shape[2:])
    y = y.moveaxis(range(2, 2 + rank), range(3, 3 + 2 * rank, 2))  # each block, then its phases
    y = y.reshape(*y.shape[:2], *np.multiply(y.shape[2::2], y.shape[3::2]).tolist())
    for index, (axis, outputs) in enumerate(zip(axes, kept, strict=True)):
        start = outputs.start % axis.stride
        y = y.along(2 + index, slice(start, start + len(outputs)))
    return _with_bias(y, bias)


def _kept_outputs(axis: Sliding, extra: int, size: int | None, auto_pad: str) -> range:
    """The part of a transposed convolution's whole output that its pads leave."""
    whole = (axis.size - 1) * axis.stride + axis.span + extra
    before, after = axis.before, axis.after
    if auto_pad != "NOTSET" and (before or after):
        raise NotTraceable("it has both pads and auto_pad")
    if size is not None:
        before, _ = split_padding(max(whole - size, 0), auto_pad)
        after = whole - size - before
    elif auto_pad.startswith("SAME"):
        if whole < axis.size * axis.stride:
            raise NotTraceable(f"runtimes disagree on auto_pad={auto_pad} with so long a stride")
        before, after = split_padding(whole - axis.size * axis.stride, auto_pad)
    if whole - after <= before or extra < 0:
        raise NotTraceable("its pads leave no output")
    return range(before, whole - after)


def _taps_by_phase(axis: Sliding) -> tuple[Array, Array]:
    """How many inputs back the taps reach, and the tap of each (phase, shift): `taps` for none."""
    reaches = np.arange(axis.taps) * axis.dilation
    shifts, columns = np.unique(reaches // axis.stride, return_inverse=True)
    current().allowance.allocate([axis.stride, shifts.size], is_constant=True)
    table = np.full((axis.stride, shifts.size), axis.taps)
    table[reaches % axis.stride, columns] = np.arange(axis.taps)
    return shifts, table


def _convolve(x: GraphTensor, w: GraphTensor, sources: list[Array], groups: int) -> GraphTensor:
    """w is (outputs, inputs of a group, *taps), and `sources` has a table for each spatial axis."""
    if x.shape[1] != groups * w.shape[1]:
        raise NotTraceable(f"its weights are for {groups * w.shape[1]} channels, not {x.shape[1]}")
    sources = list(sources)
    for index, table in enumerate(sources):
        # On a short axis, such as the time of a streamed frame, some taps only ever see padding.
        is_used = ((table >= 0) & (table < x.shape[2 + index])).any(0)
        if is_used.any() and not is_used.all():
            sources[index] = table[:, is_used]
            w = w.take(np.flatnonzero(is_used), 2 + index)

    batch = x.shape[0]
    counts = [len(table) for table in sources]
    rows = math.prod(counts)
    taps = math.prod(w.shape[2:])
    seen = windows(x, sources, 0).reshape(batch, groups, w.shape[1], rows, taps)
    seen = seen.transpose(1, 0, 3, 2, 4).reshape(groups, batch * rows, w.shape[1] * taps)
    sums = matmul(seen, w.reshape(groups, -1, w.shape[1] * taps).mT)
    by_channel = sums.reshape(groups, batch, rows, w.shape[0] // groups).transpose(1, 0, 3, 2)
    return by_channel.reshape(batch, w.shape[0], *counts)


def _with_bias(y: GraphTensor, bias: GraphTensor | None) -> GraphTensor:
    return y if bias is None else y + bias.reshape(y.shape[1], *[1] * (y.ndim - 2))
