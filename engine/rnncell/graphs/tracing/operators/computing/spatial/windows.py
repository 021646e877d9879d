"""The windows that a convolution or a pool sees."""

from dataclasses import dataclass

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.registry import Ints, one_of
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, pad, positions


@dataclass(frozen=True)
class Sliding:
    """A kernel's way along one axis."""

    size: int  # of the input
    taps: int
    stride: int
    dilation: int
    before: int  # padding
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def sources(self, ceil_mode: bool = False) -> Array:
        """(windows, taps): the input position that each tap reads, which may be in the padding."""
        room = self.before + self.size + self.after - self.span
        if room < 0:
            raise NotTraceable(f"its kernel spans {self.span}, more than the padded input")
        count = room // self.stride + 1
        # A last window may reach past the padding, so long as it starts before it.
        if ceil_mode and room % self.stride:
            count += 1
        if ceil_mode and (count - 1) * self.stride >= self.before + self.size:
            count -= 1
        starts = positions(count) * self.stride - self.before
        return (starts[:, None] + positions(self.taps) * self.dilation).known()

    def is_inside(self, sources: Array) -> Array:
        return (sources >= 0) & (sources < self.size)


def slidings(
    x: GraphTensor,
    kernel_shape: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str = "NOTSET",
) -> list[Sliding]:
    """One for each of x's spatial axes."""
    one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    rank = len(kernel_shape)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if min(*kernel_shape, *strides, *dilations) < 1 or min(pads) < 0:
        raise NotTraceable(
            "its kernel, strides and dilations must be positive, and no pad negative"
        )
    if auto_pad != "NOTSET" and any(pads):
        raise NotTraceable("it has both pads and auto_pad")

    axes = []
    columns = (x.shape[2:], kernel_shape, strides, dilations, pads[:rank], pads[rank:])
    for size, taps, stride, dilation, before, after in zip(*columns, strict=True):
        if auto_pad.startswith("SAME"):
            if dilation > 1:
                raise NotTraceable(f"runtimes disagree on auto_pad={auto_pad} with dilations")
            total = (-(-size // stride) - 1) * stride + taps - size
            if total < -1:
                raise NotTraceable(
                    f"runtimes disagree on auto_pad={auto_pad} with so long a stride"
                )
            before, after = split_padding(max(total, 0), auto_pad)
        axes.append(Sliding(size, taps, stride, dilation, before, after))
    return axes


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def windows(x: GraphTensor, sources: list[Array], fill: float) -> GraphTensor:
    """(batch, channels, *positions) as (batch, channels, *windows, *taps)."""
    x.allocate([*x.shape[:2], *(each.size for each in sources)])  # before any part of it is made
    for index, table in enumerate(sources):
        axis = 2 + index
        size = x.shape[axis]
        is_outside = (table < 0) | (table >= size)
        if is_outside.any():
            x = pad(x, axis, 0, 1, fill)
        x = x.take(np.where(is_outside, size, table), axis).moveaxis(axis + 1, -1)
    return x
