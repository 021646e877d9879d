"""Finds a graph's frame: which of its axes are time, and the sizes of the others."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx

from rnncell.errors import TensorError, listed
from rnncell.graphs.analysis.structure import RECURRENT_OPERATORS, all_graphs, all_nodes
from rnncell.graphs.arguments import Shape
from rnncell.graphs.description import ANY_SHAPE, UNNAMED_SIZE
from rnncell.graphs.planning import GraphPlan
from rnncell.graphs.streaming.frame_graph import FrameGraph, NotStreamable
from rnncell.graphs.streaming.rewriting import Rewriter

TRACED_STEPS = 7  # the length at which an open axis is traced
_MOST_CHOICES = 12  # of the further inputs' time axes, for each axis of the main input


class TimeAxes(NamedTuple):
    """One guess at where time is."""

    axes: dict[str, int]  # by input
    length: int
    is_open: bool  # whether the file takes other lengths too


class Framing:
    def __init__(self, whole: GraphPlan) -> None:
        self._whole = whole
        description = whole.description
        self._given = description.descriptor.shapes
        skipped = {*whole.states, *whole.interface.constants}
        self._declared = {n: s.shape for n, s in description.inputs.items() if n not in skipped}
        for name, shape in self._declared.items():
            if shape == ANY_SHAPE:
                if name not in self._given:
                    raise _needs_shapes([name])
                self._declared[name] = (UNNAMED_SIZE,) * len(self._given[name])
        self._main = next(iter(self._declared))
        operators = {node.op_type for node in all_nodes(whole.model.graph)}
        self._has_recurrence = not operators.isdisjoint({*RECURRENT_OPERATORS, "Scan"})

    def guesses(self) -> Iterator[TimeAxes]:
        """Open axes come first. Without a recurrent node, time's size must be left open."""
        shape = self._declared[self._main]
        for axis in sorted(range(len(shape)), key=lambda axis: isinstance(shape[axis], int)):
            size = shape[axis]
            is_sized = isinstance(size, int) or (self._main in self._given and self._whole.states)
            if size in (0, 1) or (is_sized and not self._has_recurrence):
                continue
            further = {n: self._like(n, size) for n in self._declared if n != self._main}
            for choice in itertools.islice(itertools.product(*further.values()), _MOST_CHOICES):
                axes = {n: a for n, a in zip(further, choice, strict=True) if a is not None}
                length = size if isinstance(size, int) else TRACED_STEPS
                yield TimeAxes({self._main: axis} | axes, length, isinstance(size, str))

    def opened(self) -> Iterator[onnx.ModelProto]:
        """For a file that takes one step and has no states, as a stateful Keras model's is.

        One step shows nothing of time. So each axis of size 1 is left open in turn, in a copy.
        """
        if self._whole.states or not self._has_recurrence or len(self._declared) > 1:
            return
        for axis, size in enumerate(self._declared[self._main]):
            if size == 1:
                model = onnx.ModelProto()
                model.CopyFrom(self._whole.model)
                main = next(value for value in model.graph.input if value.name == self._main)
                main.type.tensor_type.shape.dim[axis].dim_param = "the steps of a stream"
                for graph in all_graphs(model.graph):
                    graph.ClearField("value_info")
                for output in model.graph.output:
                    output.type.tensor_type.ClearField("shape")
                yield model

    def _like(self, name: str, size: int | str) -> list[int | None]:
        """The axes of a further input that could go with such an axis of the main one."""
        shape = self._declared[name]
        is_open = isinstance(size, str)
        axes: list[int | None] = [axis for axis, own in enumerate(shape) if own == size]
        axes += [
            a for a, own in enumerate(shape) if is_open and isinstance(own, str) and own != size
        ]
        # An input without time may be a state, unless it is known which the states are.
        return axes if self._whole.description.why_no_states else [*axes, None]

    def _open_axes(self, name: str, time: Mapping[str, int]) -> list[int]:
        """Those whose sizes nothing says."""
        sizes = () if name in self._given else self._declared[name]
        return [a for a, size in enumerate(sizes) if isinstance(size, str) and a != time.get(name)]

    def _shapes(self, time: Mapping[str, int], steps: int, batch: int = 1) -> dict[str, Shape]:
        """Of all inputs but the constants. An open axis is taken for the batch."""
        shapes = {}
        for name, declared in self._declared.items():
            if len(self._open_axes(name, time)) > 1:
                raise _needs_shapes([name])
            sizes = [batch if isinstance(s, str) else s for s in self._given.get(name, declared)]
            if name in time:
                sizes[time[name]] = steps
            shapes[name] = tuple(sizes)
        shapes |= {name: self._given[name] for name in self._whole.states if name in self._given}
        try:
            shapes = self._whole.checker.with_states(shapes)
        except TensorError as error:
            raise NotStreamable(
                f"the sizes of its states cannot be told ({error}). Give the shapes of its inputs "
                "in a descriptor's `shapes`"
            ) from None
        return {name: shapes[name] for name in self._whole.interface.inputs if name in shapes}

    def _with_open_sizes(self, time: Mapping[str, int]) -> list[str]:
        return [name for name in self._declared if self._open_axes(name, time)]

    def as_it_is(self, time: Mapping[str, int]) -> FrameGraph:
        """The file's own graph: at one step, or without a time axis at its whole shapes."""
        shapes = self._shapes(time, steps=1)
        states = self._whole.states
        open_inputs = self._with_open_sizes(time)
        if open_inputs:
            doubled = self._shapes(time, steps=1, batch=2)
            if all(doubled[name] == shapes[name] for name in states):
                raise _needs_shapes(open_inputs)
        output_axes = self._growing_outputs(time, shapes) if time else {}
        return FrameGraph(self._whole.model, shapes, states, dict(time), output_axes)

    def _growing_outputs(self, time: Mapping[str, int], shapes: dict[str, Shape]) -> dict[str, int]:
        longer = self._shapes(time, steps=2)
        before = self._whole.costs.output_shapes(shapes)
        after = self._whole.costs.output_shapes(longer)
        if not before or not after or any(longer[n] != shapes[n] for n in self._whole.states):
            raise NotStreamable("it does not take a single step")
        return {
            name: axis
            for name, shape in before.items()
            for axis, (one, two) in enumerate(zip(shape, after[name], strict=False))
            if two == 2 * one
        }

    def rewriter(self, guess: TimeAxes, batch: int = 1) -> Rewriter:
        whole = self._whole
        shapes = self._shapes(guess.axes, guess.length, batch)
        constants = whole.interface.constants
        return Rewriter(whole.model, shapes, guess.axes, constants, whole.states, guess.is_open)

    def check_batch(self, guess: TimeAxes, frame: FrameGraph) -> None:
        """An open axis was traced at 1, which is right only if it is the states' batch."""
        open_inputs = self._with_open_sizes(guess.axes)
        if not open_inputs:
            return
        try:
            doubled = self.rewriter(guess, batch=2).rewrite()
        except NotStreamable:
            return  # the file takes no other size there, whatever it declares
        if _state_size(doubled) == _state_size(frame):
            raise _needs_shapes(open_inputs)


def _state_size(frame: FrameGraph) -> int:
    return sum(math.prod(frame.shapes[name]) for name in frame.states)


def _needs_shapes(names: list[str]) -> NotStreamable:
    return NotStreamable(
        f"{listed(names)} has open sizes that are neither time nor the states' batch. "
        "Give its shape in a descriptor's `shapes`"
    )
