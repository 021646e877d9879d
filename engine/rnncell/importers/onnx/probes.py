"""The sizes at which a graph is tried."""

import math
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from rnncell.importers.onnx.graph import Input
from rnncell.importers.source import Array

SMALL = 16  # a fixed size up to here is always tried as it is


class Probe(NamedTuple):
    steps: int
    batch: int
    padding: int  # the steps that even the longest row lacks, where there are lengths
    stated: tuple[int, int] | None = None  # the graph's steps and batch, if these stand for them

    def shrunk(self, to: "Probe") -> "Probe":
        """Equal sizes stay equal, as the graph's constants do not say which of them they mean."""
        steps = self.steps if self.steps <= SMALL else to.steps
        batch = self.batch if self.batch <= SMALL else to.batch
        if (steps, batch) == self[:2]:
            return self
        batch = steps if self.steps == self.batch else batch
        return Probe(steps, batch, self.padding, self[:2])

    def state_shape(self, dims: tuple[int | None, ...]) -> tuple[int, ...]:
        shape = [size or self.batch for size in dims]
        if self.stated and self.stated[1] in dims:
            shape[dims.index(self.stated[1])] = self.batch
        return tuple(shape)

    def reshape_target(self, stated: Array, elements: int) -> Array:
        """A Reshape's shape with these sizes in place of the stated ones.

        A width may equal a stated size, so this is a guess: if it is wrong, the trace fails.
        """
        if not self.stated:
            return stated
        steps, batch = self.stated
        ours = {steps: self.steps, batch: self.batch, steps * batch: self.steps * self.batch}
        choices = [[ours[size], size] if size in ours else [size] for size in stated.tolist()]
        choices[-1:] = [each[::-1] for each in choices[-1:]]  # the last axis is mostly a width
        for shape in islice(product(*choices), 256):
            size = math.prod(each for each in shape if each > 0)
            if size == elements or (min(shape, default=1) <= 0 and elements % size == 0):
                return np.array(shape, np.int64)
        return stated


# There are two, so that what holds by chance shows: a fixed index that is the last step, say, or
# a length that is taken for a constant.
PROBES = (Probe(steps=5, batch=3, padding=1), Probe(steps=7, batch=2, padding=2))


def probes_for(x: Input, axes: str, is_ragged: bool, shrink: bool) -> list[Probe]:
    """`shrink` treats large fixed sizes as if they were open."""
    sizes, probes = dict(zip(axes, x.dims, strict=False)), []
    for each in PROBES:
        steps, batch = sizes.get("t", 1) or each.steps, sizes.get("n", 1) or each.batch
        probe = Probe(steps, batch, each.padding if is_ragged else 0)
        probes.append(probe.shrunk(each) if shrink else probe)
    return list(dict.fromkeys(probes))
