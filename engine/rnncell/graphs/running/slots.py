"""Runs a graph as a slot program, for the calls that have its shapes and constants."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy import empty, ndarray

from rnncell.cpu.slots.runner import SlotRunner, compile_kernels
from rnncell.errors import TensorError
from rnncell.graphs.arguments import Feeds, Run, Shapes
from rnncell.graphs.running.process import compiling
from rnncell.graphs.tracing import NotTraceable, Traced
from rnncell.model.number_types import converted
from rnncell.model.signature import Array, Cost

_FLOAT32 = np.dtype(np.float32)
_MANY_RUNS = 2**20  # enough for the form that runs many at once

_Inputs = list[tuple[str, tuple[int, ...], Array | None]]
_Outputs = list[tuple[str, tuple[int, ...]]]


class SlotGraph:
    # Takes a run whose values slots cannot hold, such as an integer past 2**24.
    fallback: Run | None = None

    def __init__(
        self,
        traced: Traced,
        constants: Feeds,
        states: Mapping[str, str],
        threads: int,
    ) -> None:
        with compiling():
            compile_kernels()
        self.runner = SlotRunner(
            traced.program, states if _keep_their_shapes(states, traced) else {}
        )
        self.checks = traced.checks
        self._traced = traced
        self._constants = constants
        self._threads = threads
        self.nbytes = self.runner.nbytes
        self.shapes: Shapes = {name: tensor.shape for name, tensor in traced.inputs.items()}

        # For `run_plain`: each input's shape, and the zeros that stand in for it if it is a state.
        self._plain_inputs = [
            (name, shape, np.zeros(shape, _FLOAT32) if name in states else None)
            for name, shape in self.shapes.items()
        ]
        self._plain_outputs = [(name, tensor.shape) for name, tensor in traced.outputs.items()]
        self._many_layout: tuple[int, _Inputs, _Outputs] = (-1, [], [])
        self._names = frozenset(self.shapes)
        tensors = [*traced.inputs.values(), *traced.outputs.values()]
        self.has_checks = bool(traced.checks)
        self.is_plain = not self.has_checks and all(each.dtype == _FLOAT32 for each in tensors)

    def run_plain(self, inputs: Mapping[str, object]) -> dict[str, Array] | None:
        """The usual call, which takes a few microseconds in all: so nothing is converted.

        None unless every input is just as the program reads it. The program must be plain.
        """
        if not self._names.issuperset(inputs) and not self._others_are_constants(inputs):
            return None
        return self._run_as_given(inputs, self._plain_inputs, self._plain_outputs, 1)

    def run_many_plain(self, inputs: Mapping[str, object]) -> dict[str, Array] | None:
        """Like `run_plain`, with a first axis of runs. No state may be left out."""
        first = next(iter(inputs.values()), None)
        if len(inputs) != len(self._names) or type(first) is not ndarray or not first.ndim:
            return None
        runs = len(first)
        layout = self._many_layout  # callers mostly repeat a count
        if layout[0] != runs:
            layout = self._many_layout = (
                runs,
                [(name, (runs, *shape), None) for name, shape in self.shapes.items()],
                [(name, (runs, *shape)) for name, shape in self._plain_outputs],
            )
        return self._run_as_given(inputs, layout[1], layout[2], runs)

    def _run_as_given(
        self, inputs: Mapping[str, object], expected: _Inputs, results: _Outputs, runs: int
    ) -> dict[str, Array] | None:
        arrays = []
        for name, shape, zeros in expected:
            array = inputs.get(name, zeros)
            if type(array) is not ndarray or array.dtype != _FLOAT32 or array.shape != shape:
                return None
            flags = array.flags
            if not (flags.c_contiguous and flags.aligned):
                return None
            arrays.append(array)
        outputs = {}
        for name, shape in results:
            outputs[name] = empty(shape, _FLOAT32)
        self.runner.run((*arrays, *outputs.values()), runs, self._threads)
        return outputs

    def _others_are_constants(self, inputs: Mapping[str, object]) -> bool:
        for name in inputs.keys() - self._names:
            constant = self._constants.get(name)
            value = inputs[name]
            if constant is None or type(value) is not ndarray or value.dtype != constant.dtype:
                return False
            if value.shape != constant.shape or value.tobytes() != constant.tobytes():
                return False
        return True

    def takes(self, feeds: Feeds, axes_before: int) -> bool:
        """Whether the feeds have the program's shapes and constants, after any axis of runs."""
        if any(feeds[name].shape[axes_before:] != shape for name, shape in self.shapes.items()):
            return False
        for name, constant in self._constants.items():
            given = feeds[name]
            shape = given.shape[axes_before:]
            is_scalar = constant.shape == () and shape == (1,)
            if not (shape == constant.shape or is_scalar) or not (given == constant).all():
                return False
        return True

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        as_many = {name: array[None] for name, array in feeds.items()}
        return [result[0, ...] for result in self.run_many(1, as_many, outputs)]

    def run_many(self, runs: int, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        """Every tensor has a first axis of `runs`."""
        traced = self._traced
        inputs = [_as_slots(feeds[name]) for name in traced.inputs]
        results = {name: empty((runs, *shape), _FLOAT32) for name, shape in self._plain_outputs}
        failures = [empty((runs, len(traced.checks)), _FLOAT32)] if traced.checks else []
        if runs:
            self.runner.run((*inputs, *results.values(), *failures), runs, self._threads)
        wanted = [_from_slots(results[name], traced.outputs[name].dtype) for name in outputs]
        if failures and np.count_nonzero(failures[0]):
            for run in np.flatnonzero(failures[0].any(axis=1)):
                check = traced.checks[np.flatnonzero(failures[0][run])[0]]
                if check.is_bad_input:
                    raise TensorError(f"run {run}: {check.message}" if runs > 1 else check.message)
                if self.fallback is None:
                    raise NotTraceable(check.message)
                own = {name: array[run, ...] for name, array in feeds.items()}
                for array, result in zip(wanted, self.fallback(own, outputs), strict=True):
                    array[run] = result
        return wanted

    def most_scratch_bytes(self) -> int:
        """Of one thread, however many runs a call has."""
        return self.runner.scratch_bytes(_MANY_RUNS, threads=1)

    def cost(self) -> Cost:
        values = sum(math.prod(shape) for _, shape in self._plain_outputs)
        elements = values + sum(map(math.prod, self.shapes.values()))
        nbytes = self.runner.scratch_bytes(1, 1) + 12 * elements  # as slots, and in their own type
        return Cost(1, 1, self.runner.multiply_adds + elements, nbytes, values)


def _keep_their_shapes(states: Mapping[str, str], traced: Traced) -> bool:
    """A state that grows, as a cache of keys does, cannot be stepped in place."""
    return all(traced.inputs[n].shape == traced.outputs[out].shape for n, out in states.items())


def _as_slots(array: Array) -> Array:
    flags = array.flags
    if array.dtype == _FLOAT32 and flags.c_contiguous and flags.aligned:
        return array
    return converted(array, _FLOAT32, copy=True)


def _from_slots(array: Array, dtype: np.dtype) -> Array:
    if dtype == _FLOAT32:
        return array
    with np.errstate(invalid="ignore"):  # a run that failed a check may hold anything
        return converted(array, dtype)
