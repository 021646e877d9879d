"""Where the steps of a sequence lie in a tensor."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rnncell.graphs.arguments import Shape
from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.tracing.operators.registry import Value
from rnncell.model.signature import Array


@dataclass(frozen=True, eq=False)
class Untimed:
    """A run-time tensor without a time axis. The frame graph has it whole, under `name`.

    A *final* one depends on the sequence, as a last step does. For each frame it is then what it
    would be if the sequence ended there.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    is_final: bool = False

    def frame(self) -> Untimed:
        return self


@dataclass(frozen=True, eq=False)
class Timed:
    """A tensor with a time axis. The frame graph has the current step's part, under `name`.

    `steps` holds the step of each position on the axis. Several positions have the same one where
    time is merged with another axis. Padding counts on, below 0 and past the last step.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    axis: int
    steps: Array
    fill: float = 0.0  # of the padding before step 0

    @property
    def lead(self) -> int:
        """The steps of padding before the sequence, by which that is delayed."""
        return -int(self.steps.min())

    @property
    def is_consecutive(self) -> bool:
        return bool((np.diff(self.steps) == 1).all())

    @property
    def frame_shape(self) -> Shape:
        return resized(self.shape, self.axis, int(np.count_nonzero(self.steps == 0)))

    def frame(self) -> Untimed:
        return Untimed(self.name, self.frame_shape, self.dtype)

    def at_step(self, elements: Array, step: int) -> Array:
        """That step's part of an array of this shape."""
        return elements.compress(self.steps == step, self.axis)

    def labels(self) -> Array:
        """The step of each element."""
        return self.steps.reshape(resized((1,) * len(self.shape), self.axis, -1))


Live = Timed | Untimed
Operand = Live | Value  # the last is known while rewriting


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def located(result: Untimed, labels: Array, length: int) -> Live:
    """The result, by its elements' steps in a sequence of this length. NaN marks no step."""
    has_step = ~np.isnan(labels)
    present = np.unique(labels[has_step])
    if not present.size:
        return result
    if present.tolist() == [length - 1]:
        return replace(result, is_final=True)
    if present.size == 1:
        raise NotStreamable("takes one step of the sequence, which is not the last")

    for axis in range(labels.ndim):
        others = tuple(other for other in range(labels.ndim) if other != axis)
        profile = np.fmax.reduce(labels, others, keepdims=True)
        if (profile == labels)[has_step].all():
            steps = _with_padding(profile.ravel())
            return Timed(result.name, result.shape, result.dtype, axis, _in_order(steps))
    raise NotStreamable("spreads the steps over several axes, or joins different steps")


def _with_padding(profile: Array) -> Array:
    """Positions without a step, at either end, count on from those that have one."""
    real = np.flatnonzero(~np.isnan(profile))
    if real.size == profile.size:
        return profile.astype(np.int64)
    steps: Array = np.arange(profile.size) + int(profile[real[0]]) - real[0]
    if not np.array_equal(steps[real], profile[real]) or (np.diff(real) != 1).any():
        raise NotStreamable("puts values between the steps")
    return steps


def _in_order(steps: Array) -> Array:
    distinct, firsts, counts = np.unique(steps, return_index=True, return_counts=True)
    if (np.diff(firsts) < 0).any():
        raise NotStreamable("looks ahead: it puts later steps before earlier ones")
    if distinct[0] > 0:
        raise NotStreamable(f"looks ahead: its first step is step {distinct[0]} of the input")
    if (np.diff(distinct) != 1).any() or (counts != counts[0]).any() or distinct[-1] < 0:
        raise NotStreamable("skips or repeats steps")
    return steps
