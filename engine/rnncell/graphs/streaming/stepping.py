"""Runs a frame graph over the frames of many streams, carrying their states."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy import empty, ndarray

from rnncell.cancellation import this_thread
from rnncell.errors import FrameError, TensorError
from rnncell.graphs.arguments import Feeds, Run
from rnncell.graphs.streaming.signature import FrameTensor, GraphStreamSignature
from rnncell.model.calls.bound_step import BoundStep
from rnncell.model.number_types import Floats, as_float32, as_indices, converted
from rnncell.model.signature import Array

if TYPE_CHECKING:
    from rnncell.graphs.running.slots import SlotGraph

_FLOAT32 = np.dtype(np.float32)
_INT64 = np.dtype(np.int64)
_LARGEST_INTEGER = 2**24 - 1  # that frames and states, which are float32, hold exactly

Causes = dict[int, str]  # why streams failed, by their rows
Chunks = dict[str, Floats]  # each (steps, streams, ...), and C-contiguous


class GraphStepper(ABC):
    """A stream either takes all its frames or stays where it was."""

    def __init__(self, signature: GraphStreamSignature, may_fail: bool) -> None:
        self.signature = signature
        description = signature.description
        self._frame_shapes = {name: spec.shape for name, spec in signature.frames.inputs.items()}
        self._integer_ranges = {
            name: _integer_range(tensor)
            for name, tensor in description.inputs.items()
            if not tensor.is_real
        }
        self.may_fail = may_fail or bool(self._integer_ranges)
        self._output_sizes = {name: tensor.size for name, tensor in description.outputs.items()}
        self._gives_integers = signature.output.dtype != "float32"

    @property
    def has_bound_step(self) -> bool:
        return False

    def bound_step(self, states: Floats, lengths: Array | None) -> BoundStep | None:
        """See `Model.bound_step`."""
        return None

    @abstractmethod
    def _advance(
        self, chunks: Chunks, outputs: Chunks, states: Floats, lengths: Array | None, steps: int
    ) -> Causes:
        """Fill the outputs, with zeros past a stream's length, and change the states."""

    def step(
        self, inputs: Mapping[str, Array], states: Floats, lengths: Sequence[int] | None
    ) -> Array:
        streams = checked_count(states, self.signature.state_size)
        steps, chunks = self._checked_chunks(inputs, streams)
        real_steps = None if lengths is None else checked_lengths(lengths, steps, streams)
        outputs = {}
        for name, size in self._output_sizes.items():
            outputs[name] = empty((steps, streams, size), _FLOAT32)
        if not steps or not streams:
            return self._joined(outputs)
        if not self.may_fail and this_thread.block is None:
            self._advance(chunks, outputs, states, real_steps, steps)
            return self._joined(outputs)

        earlier = states.copy()
        causes = self._zero_bad_integers(chunks, real_steps)
        try:
            causes = self._advance(chunks, outputs, states, real_steps, steps) | causes
        except BaseException:
            states[...] = earlier
            raise
        if not causes:
            return self._joined(outputs)
        failed = sorted(causes)
        states[failed] = earlier[failed]
        for output in outputs.values():
            output[:, failed] = 0
        raise FrameError({row: causes[row] for row in failed}, self._joined(outputs))

    def _checked_chunks(self, inputs: Mapping[str, Array], streams: int) -> tuple[int, Chunks]:
        if inputs.keys() != self._frame_shapes.keys():
            self.signature.frames.check_inputs(inputs)
        chunks = {}
        steps = -1
        for name, frame in self._frame_shapes.items():
            array = inputs[name]
            if not (type(array) is ndarray and array.dtype == _FLOAT32 and array.flags.carray):
                array = as_float32(f"{name!r:.260}", array)
            if steps < 0:
                steps = len(array) if array.ndim else 0
            if array.shape != (steps, streams, *frame):
                raise TensorError(
                    f"for {steps} steps of {streams} streams, {name!r:.260} must have shape "
                    f"{(steps, streams, *frame)}, got {array.shape}"
                )
            chunks[name] = array
        return steps, chunks

    def _zero_bad_integers(self, chunks: Chunks, lengths: Array | None) -> Causes:
        causes: Causes = {}
        for name, (low, high) in self._integer_ranges.items():
            chunk = chunks[name].reshape(*chunks[name].shape[:2], -1)
            is_bad = chunk != np.minimum(np.maximum(np.rint(chunk), low), high)
            if np.count_nonzero(is_bad):
                chunks[name] = np.where(is_bad, _FLOAT32.type(0), chunk)
                is_bad = is_bad.any(axis=2)
                if lengths is not None:
                    is_bad &= np.arange(len(chunk))[:, None] < lengths
                cause = f"{name!r:.260} must hold whole numbers from {low:,} to {high:,}"
                causes |= dict.fromkeys(np.flatnonzero(is_bad.any(axis=0)).tolist(), cause)
        return causes

    def _joined(self, outputs: Chunks) -> Array:
        if len(outputs) > 1:
            return np.concatenate(list(outputs.values()), axis=2)
        [out] = outputs.values()
        if self._gives_integers:
            return out.astype(_INT64) if self.signature.output.shape else out[..., 0].astype(_INT64)
        return out


class SlotStepper(GraphStepper):
    """All frames of all streams in one call of compiled code."""

    def __init__(self, signature: GraphStreamSignature, slots: SlotGraph, threads: int) -> None:
        super().__init__(signature, may_fail=slots.has_checks)
        self._runner = slots.runner
        self._checks = slots.checks
        self._threads = threads
        assert list(self._runner.states) == list(signature.description.states)
        # The program has the file's order, and the signature has the main tensors first.
        self._inputs = [name for name in self._runner.input_shapes if name in self._frame_shapes]
        self._outputs = [name for name in self._runner.output_shapes if name in self._output_sizes]

    @property
    def has_bound_step(self) -> bool:
        """Only `step` checks that integers are whole and fit their type. A fed id always does."""
        tensors = self.signature.description.inputs
        return all(
            not self._frame_shapes[name] and tensors[name].dtype in ("int32", "int64")
            for name in self._integer_ranges
        )

    def bound_step(self, states: Floats, lengths: Array | None) -> BoundStep | None:
        if not self.has_bound_step:
            return None
        streams = checked_count(states, self.signature.state_size)
        description = self.signature.description
        inputs = {
            n: np.zeros((streams, description.inputs[n].size), _FLOAT32) for n in self._inputs
        }
        outputs = {n: np.zeros((streams, self._output_sizes[n]), _FLOAT32) for n in self._outputs}
        arrays = (*inputs.values(), *outputs.values())
        failures = None
        if self._checks:
            failures = np.zeros((streams, len(self._checks)), _FLOAT32)
            arrays += (failures,)
        step = self._runner.bind_step(arrays, states, lengths, self._threads)
        return BoundStep(
            kernel=step.kernel,
            arrays=(step.arrays, step.arrays),
            words=step.words,
            x=inputs[self.signature.frames.main_input],
            out=outputs[self.signature.frames.main_output],
            failures=failures,
            causes=[check.message for check in self._checks],
            kept=step.memory,
        )

    def _advance(
        self, chunks: Chunks, outputs: Chunks, states: Floats, lengths: Array | None, steps: int
    ) -> Causes:
        arrays = (*map(chunks.__getitem__, self._inputs), *map(outputs.__getitem__, self._outputs))
        if not self._checks:
            self._runner.step(arrays, states, lengths, steps, self._threads)
            return {}
        failures = empty((steps, len(states), len(self._checks)), _FLOAT32)
        self._runner.step((*arrays, failures), states, lengths, steps, self._threads)
        causes: Causes = {}
        if np.count_nonzero(failures):
            for _, row, check in np.argwhere(failures).tolist():
                causes.setdefault(row, self._checks[check].message)
        return causes


class RuntimeStepper(GraphStepper):
    """One frame of one stream at a time, since ONNX Runtime's bits depend on its tensors' sizes."""

    def __init__(
        self,
        signature: GraphStreamSignature,
        run: Run,
        constants: Feeds,
        states: Mapping[str, str],
        dtypes: Mapping[str, str],
    ) -> None:
        super().__init__(signature, may_fail=True)
        self._run = run
        self._constants = constants
        self._dtypes = {name: np.dtype(dtype) for name, dtype in dtypes.items()}
        self._wanted = [*self._output_sizes, *map(states.__getitem__, signature.description.states)]
        self._tensors = signature.description.inputs | signature.description.states

    def _advance(
        self, chunks: Chunks, outputs: Chunks, states: Floats, lengths: Array | None, steps: int
    ) -> Causes:
        causes: Causes = {}
        views = self.signature.state_views(states)
        for output in outputs.values():
            output.fill(0)
        for row in range(len(states)):
            own = {name: view[row, ...] for name, view in views.items()}
            try:
                for step in range(steps if lengths is None else lengths[row]):
                    frames = {name: chunk[step, row, ...] for name, chunk in chunks.items()}
                    targets = [*(output[step, row] for output in outputs.values()), *own.values()]
                    self._run_frame(frames | own, targets)
            except TensorError as error:
                causes[row] = str(error)
        return causes

    def _run_frame(self, sources: Mapping[str, Floats], targets: Sequence[Floats]) -> None:
        feeds = dict(self._constants)
        for name, array in sources.items():
            feeds[name] = converted(array.reshape(self._tensors[name].shape), self._dtypes[name])
        results = self._run(feeds, self._wanted)  # copies, so no target is also a result
        for name, target, result in zip(self._wanted, targets, results, strict=True):
            if result.size != target.size:
                raise TensorError(f"{name!r:.260} changed its size, to {result.shape}")
            target[...] = converted(result, _FLOAT32).reshape(target.shape)
            if result.dtype.kind in "iu" and np.abs(target).max(initial=0) > _LARGEST_INTEGER:
                raise TensorError(f"{name!r:.260} holds an integer past {_LARGEST_INTEGER:,}")


def checked_count(states: Floats, state_size: int) -> int:
    """Compiled code writes to them, so nothing is converted."""
    if (
        type(states) is not ndarray
        or states.dtype != _FLOAT32
        or states.shape[1:] != (state_size,)
        or not states.flags.behaved
        or (state_size > 1 and states.size and states.strides[1] != 4)
    ):
        raise TensorError(
            f"states must be a writable float32 array of shape (streams, {state_size}), "
            "whose rows are contiguous"
        )
    return len(states)


def checked_lengths(lengths: Sequence[int], steps: int, streams: int) -> Array:
    array = as_indices("lengths", lengths)
    if array.shape != (streams,) or ((array < 0) | (array > steps)).any():
        raise TensorError(f"lengths must be {streams} integers from 0 to {steps}")
    return array.copy()  # so that nothing can change them once they are checked


def _integer_range(tensor: FrameTensor) -> tuple[int, int]:
    if tensor.dtype == "bool":
        return 0, 1
    limits = np.iinfo(tensor.dtype)
    return max(limits.min, -_LARGEST_INTEGER), min(limits.max, _LARGEST_INTEGER)
