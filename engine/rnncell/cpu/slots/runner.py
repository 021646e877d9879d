"""Runs a computation: independent runs, or frames of streams."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnncell.cancellation import this_thread
from rnncell.cpu.emit.host import LANES
from rnncell.cpu.emit.structs import view
from rnncell.cpu.runtime import pool
from rnncell.cpu.runtime.alignment import allocate
from rnncell.cpu.runtime.threads import available_cpus
from rnncell.cpu.slots.building.nodes import (
    Computation,
    Float32s,
    SlotFold,
    SlotPairProduct,
    SlotProduct,
)
from rnncell.cpu.slots.kernels.groups import (
    SlotCall,
    TensorSource,
    ThreadMemory,
    run_call,
    run_share,
)
from rnncell.cpu.slots.kernels.interpreter import interpret
from rnncell.cpu.slots.optimising import optimise
from rnncell.cpu.slots.planning.planner import SlotPlan, plan
from rnncell.errors import CancelledError

Arrays = tuple[NDArray[Any], ...]

KERNELS = (interpret, run_share, run_call, *pool.KERNELS)

_LEAST_CYCLES_FOR_A_THREAD = 50_000  # waking one takes about this long
_MOST_IDLE_THREADS = available_cpus()  # whose arenas are kept between calls


def compile_kernels() -> None:
    """Make the kernels ready. They serve every slot program."""
    for kernel in KERNELS:
        kernel.compile()


def load_cached() -> bool:
    """Whether the kernels are ready, after a look in the disk cache. This never compiles."""
    return all(kernel.load_cached() for kernel in KERNELS)


def is_compiled() -> bool:
    return all(kernel.is_compiled for kernel in KERNELS)


class _CallMemory:
    """All that one call writes to. Between calls it is kept as a spare."""

    def __init__(self, program: SlotPlan, tensor_count: int, threads: int, wide: bool) -> None:
        self.threads = threads
        self.wide = wide
        self._kept: list[NDArray[Any]] = []
        wide_form = program.wide if wide else None
        memories = [
            ThreadMemory(
                group=self._keep(allocate(8 * (1 + tensor_count) * LANES)),
                members=self._keep(allocate(8 * 2 * LANES)),
                narrow_arena=self._keep(program.narrow.new_arena()),
                wide_arena=self._keep(wide_form.new_arena()) if wide_form else 0,
            )
            for _ in range(threads)
        ]

        memory = allocate(8 * len(fields(SlotCall)))
        self.address = self._keep(memory)
        call = view(SlotCall, memory)
        call.interpret = interpret.address
        call.task = run_share.address
        call.pool = pool.POOL.memory.ctypes.data
        call.narrow_code = program.narrow.code.ctypes.data
        call.narrow_weights = program.narrow.weights.ctypes.data
        if wide_form:
            call.wide_code = wide_form.code.ctypes.data
            call.wide_weights = wide_form.weights.ctypes.data
        call.least_wide = program.least_wide
        call.tensor_count = tensor_count
        call.memories = self._keep(np.array(memories, np.int64))

    def _keep(self, array: NDArray[Any]) -> int:
        self._kept.append(array)
        return array.ctypes.data


class SlotStep(NamedTuple):
    kernel: int  # its address
    arrays: tuple[NDArray[Any] | None, ...]  # its first argument
    words: tuple[int, ...]  # the others
    memory: object  # which they point into


class SlotRunner:
    """A planned computation. Any number of threads may call it at once.

    A run's results have the same bits whatever other runs come with it, and on any threads.
    `states` maps inputs to the outputs that are their next values; only `step` needs it.

    Arrays are **not checked**: each must be C-contiguous float32, and of the right size.
    """

    def __init__(self, computation: Computation, states: Mapping[str, str] | None = None) -> None:
        self.states = dict(states or {})
        self.input_shapes = {name: slots.shape for name, slots in computation.inputs.items()}
        self.output_shapes = {name: slots.shape for name, slots in computation.outputs.items()}
        for name, output in self.states.items():
            if computation.inputs[name].size != computation.outputs[output].size:
                raise ValueError(f"the state {name!r} and its output {output!r} differ in size")
        if len(set(self.states.values())) < len(self.states):
            raise ValueError("two states have the same output")
        self.state_size = sum(computation.inputs[name].size for name in self.states)

        optimised = optimise(computation)
        self.multiply_adds = _multiply_adds(optimised)
        self._plan = plan(optimised, self.states)
        self._least_wide = self._plan.least_wide
        self._spares: list[_CallMemory] = []

        sizes = map(math.prod, [*self.input_shapes.values(), *self.output_shapes.values()])
        sources = [TensorSource(array, 0, 4 * size) for array, size in enumerate(sizes)]
        self._tensor_count = len(sources)
        self._sources = np.array([sources, self._step_sources()], np.int64)
        self._for_run = self._sources[0].ctypes.data
        self._for_step = self._sources[1].ctypes.data

    @property
    def nbytes(self) -> int:
        """The most that it holds between calls: code, weights and idle arenas."""
        forms = [form for form in (self._plan.narrow, self._plan.wide) if form]
        return sum(form.nbytes + _MOST_IDLE_THREADS * form.arena_bytes for form in forms)

    def scratch_bytes(self, runs: int, threads: int = 1) -> int:
        """The further memory that a call takes."""
        nbytes = self._plan.narrow.arena_bytes
        if self._plan.wide and runs >= self._least_wide:
            nbytes += self._plan.wide.arena_bytes
        return nbytes * self._useful_threads(runs, 1, threads)

    def run(self, arrays: Arrays, runs: int, threads: int = 1) -> None:
        """`arrays` is all inputs and then all outputs, each with a first axis of `runs`."""
        self._call(arrays, self._for_run, runs, 1, 0, threads, 0)

    def step(
        self,
        arrays: Arrays,
        states: Float32s,
        lengths: NDArray[np.int64] | None,
        frames: int,
        threads: int = 1,
    ) -> None:
        """Advance streams by `frames` frames, or each by its length.

        `arrays` is the inputs and then the outputs that are no states, each (frames, streams, ...).
        Outputs are zero past a stream's length. `states` is (streams, state_size), with any stride
        between its rows, and changes in place. A row holds the states, flattened and joined.
        After a cancellation, the streams have advanced by different numbers of frames.
        """
        lengths_at = 0
        if lengths is not None:
            lengths_at = len(arrays) + 1
            for output in arrays[len(self.input_shapes) - len(self.states) :]:
                output.fill(0)
        everything = (*arrays, states, lengths)
        stride = states.strides[0]
        self._call(everything, self._for_step, len(states), frames, stride, threads, lengths_at)

    def bind_step(
        self, arrays: Arrays, states: Float32s, lengths: NDArray[np.int64] | None, threads: int
    ) -> SlotStep:
        """One frame of `step`, for compiled code to call. It leaves a skipped stream's outputs."""
        runs = len(states)
        threads = self._useful_threads(runs, 1, threads)
        if threads > 1:
            pool.POOL.start(threads)
        memory = _CallMemory(self._plan, self._tensor_count, threads, runs >= self._least_wide)
        stride = states.strides[0]
        flag = this_thread.flag_address
        lengths_at = 0 if lengths is None else len(arrays) + 1
        words = (memory.address, self._for_step, runs, 1, stride, threads, flag, lengths_at)
        return SlotStep(run_call.address, (*arrays, states, lengths), words, memory)

    def _call(
        self,
        arrays: tuple[Any, ...],
        sources: int,
        runs: int,
        frames: int,
        stride: int,
        threads: int,
        lengths_at: int,
    ) -> None:
        if runs == 1:
            threads = 1
        elif threads > 1:
            threads = self._useful_threads(runs, frames, threads)
            pool.POOL.start(threads)
        wide = runs >= self._least_wide
        try:
            memory = self._spares.pop()
        except IndexError:
            memory = _CallMemory(self._plan, self._tensor_count, threads, wide)
        if memory.threads < threads or memory.wide < wide:
            most = max(threads, memory.threads)
            memory = _CallMemory(self._plan, self._tensor_count, most, wide or memory.wide)

        flag = this_thread.flag_address
        cancelled = run_call.run(
            arrays, memory.address, sources, runs, frames, stride, threads, flag, lengths_at
        )
        if not self._spares or self._has_room_for(memory):
            self._spares.append(memory)
        if cancelled:
            raise CancelledError("the call was cancelled")

    def _has_room_for(self, memory: _CallMemory) -> bool:
        return sum(spare.threads for spare in [*self._spares, memory]) <= _MOST_IDLE_THREADS

    def _useful_threads(self, runs: int, frames: int, threads: int) -> int:
        wide = self._plan.wide
        cycles = runs * self._plan.narrow.cycles
        parts = runs
        if wide and runs >= self._least_wide:
            groups = math.ceil(runs / LANES)
            cycles = groups * wide.cycles
            if math.ceil(runs / threads) >= self._least_wide:
                parts = groups  # part of a group takes as long as all of it
        return max(1, min(threads, parts, int(frames * cycles / _LEAST_CYCLES_FOR_A_THREAD)))

    def _step_sources(self) -> list[TensorSource]:
        """A step's arrays are those that are no states, and then the rows of states."""
        input_offsets = {}
        offset = 0
        for name in self.states:
            input_offsets[name] = offset
            offset += 4 * math.prod(self.input_shapes[name])
        output_offsets = {self.states[name]: start for name, start in input_offsets.items()}

        rows = len(self.input_shapes) + len(self.output_shapes) - 2 * len(self.states)
        arrays = itertools.count()
        sources = []
        for shapes, offsets in [
            (self.input_shapes, input_offsets),
            (self.output_shapes, output_offsets),
        ]:
            for name, shape in shapes.items():
                if name in offsets:
                    sources.append(TensorSource(rows, offsets[name], nbytes=-1))
                else:
                    sources.append(TensorSource(next(arrays), 0, 4 * math.prod(shape)))
        return sources


def _multiply_adds(computation: Computation) -> int:
    """Each element of any other node counts as one."""
    total = 0
    for node in computation.nodes:
        if isinstance(node, SlotProduct | SlotPairProduct):
            total += node.a.size * node.out.shape[1]
        else:
            total += node.operands[0].size if isinstance(node, SlotFold) else node.out.size
    return total
