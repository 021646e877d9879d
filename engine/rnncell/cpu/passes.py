"""Forward and backward on the CPU, for callers who leave the memory to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy import empty  # looking up `np.empty` would add a fifth to each allocation

from rnncell.cpu.binding import Binding
from rnncell.cpu.execution import (
    Packed,
    as_bases,
    borrow_scratch,
    return_scratch,
    run,
    store_gradient,
)
from rnncell.cpu.float16 import convert_float16
from rnncell.cpu.planning.needs import Needs
from rnncell.cpu.planning.packing.transposing import transpose
from rnncell.cpu.planning.planner import Planner, check_backward
from rnncell.cpu.planning.program import Program
from rnncell.cpu.runtime.alignment import allocate
from rnncell.cpu.runtime.pool import POOL
from rnncell.cpu.shortcut import shortcut
from rnncell.model.calls.arguments import CallChecker, Converters, Tensors
from rnncell.model.calls.kinds import BACKWARD_KINDS
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import Layout, layout
from rnncell.model.number_types import Floats, as_float32, as_indices, set_float16_converter
from rnncell.model.tensors import INPUT_GRADIENTS, STATES, weight_shapes
from rnncell.model.weights.native import Weights
from rnncell.results import Gradients, Result, Shortcut

set_float16_converter(convert_float16)

_FLOAT32 = np.dtype(np.float32)
_INT64 = np.dtype(np.int64)


class CpuBackend:
    converters = Converters(floats=as_float32, integers=as_indices)

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.planner = Planner(descriptor)

    @cached_property
    def weight_layouts(self) -> dict[str, Layout]:
        return {name: layout(self.descriptor, name) for name in weight_shapes(self.descriptor)}

    @property
    def work(self) -> int:
        return self.planner.network.load.work

    @property
    def packed_nbytes(self) -> int:
        return self.planner.network.weights.nbytes

    def require(self, feature: str) -> None:
        if feature == "backward":
            check_backward(self.descriptor)

    def compile(self, backward: bool) -> None:
        self.planner.compile(backward)

    def load_cached(self, backward: bool) -> bool:
        return all(kernel.load_cached() for kernel in self.planner.kernels(backward))

    def is_compiled(self, backward: bool) -> bool:
        return all(kernel.is_compiled for kernel in self.planner.kernels(backward))

    def pack(self, weights: Weights) -> Packed:
        return Packed(self.planner.network, weights)

    def plan(self, call: CallChecker, threads: int, train: bool, observe: bool) -> CpuForward:
        if train:
            program = self.planner.training(call.steps, call.batch, threads, observe)
        else:
            program = self.planner.inference(call.steps, call.batch, threads, observe)
        return CpuForward(self, program, call, train)

    def binding(
        self, steps: int, batch: int, threads: int, weights: Callable[[], Packed], train: bool
    ) -> Binding:
        return Binding(Needs(self.planner, steps, batch, threads), weights, train)


class CpuForward:
    """A forward pass of one size."""

    def __init__(
        self, backend: CpuBackend, program: Program, call: CallChecker, train: bool
    ) -> None:
        descriptor = backend.descriptor
        self.backend = backend
        self.program = program
        self.call = call
        self._train = train
        self._y_shape = call.shapes["y"]
        self._h_shape = call.shapes["h_n"]
        self._c_shape = call.shapes.get("c_n")
        self._out_shape = call.shapes["out"] if descriptor.output_layers else None
        self._out_type = _INT64 if descriptor.gives_ids else _FLOAT32

    def shortcut(self) -> Shortcut:
        return shortcut(self.program, self.call)

    def run(self, packed: Packed, x: Any, inputs: Tensors, gates: tuple[str, ...]) -> Result:
        y = empty(self._y_shape, _FLOAT32)
        out = empty(self._out_shape, self._out_type) if self._out_shape else y
        h_n = empty(self._h_shape, _FLOAT32)
        c_n = empty(self._c_shape, _FLOAT32) if self._c_shape else None
        result = Result(y, out, h_n, c_n)

        program = self.program
        scratch = borrow_scratch(program.scratch_bytes)
        if self._train or gates:
            tensors = {"x": x, **inputs, "y": y, "out": out, "h_n": h_n, "c_n": c_n}
            tensors |= self._keep_more(result, packed, {"x": x, **inputs}, gates)
            arrays = as_bases(program, tensors | {"scratch": scratch, "weights": packed.memory})
        else:
            # What `as_bases` would give. It takes as long as a whole step of a small cell.
            arrays = (
                program.image, POOL.memory, scratch, inputs.get("lengths"), None, packed.memory,
                x, inputs.get("attention"), inputs.get("h0"), inputs.get("c0"), y, out, h_n, c_n,
            )  # fmt: skip
        call = self.call
        run(program, arrays, call.steps, call.steps, call.batch)
        return_scratch(scratch)
        return result

    def _keep_more(
        self, result: Result, packed: Packed, inputs: Tensors, gates: tuple[str, ...]
    ) -> Tensors:
        """Give the result its gates and its tape, and return their arrays."""
        tensors: Tensors = {}
        if gates:
            result.gates = {name: empty(self.call.shape(name), _FLOAT32) for name in gates}
            tensors |= result.gates
        if self._train:
            # The initial states go into the workspace. Backward reads the other inputs again.
            kept = {name: array.copy() for name, array in inputs.items() if name not in STATES}
            kept["workspace"] = allocate(self.program.workspace_bytes)
            result.tape = CpuTape(self, packed, kept)
            tensors |= kept
        return tensors


@dataclass(frozen=True)
class CpuTape:
    """What a training forward leaves for backward. The inputs in it are its own copies."""

    forward: CpuForward
    packed: Packed
    tensors: Tensors

    @property
    def descriptor(self) -> Descriptor:
        return self.forward.backend.descriptor

    @property
    def checker(self) -> CallChecker:
        return self.forward.call

    def backward(
        self, upstream: Mapping[str, Floats], kind: str, earlier: dict[str, Floats] | None
    ) -> Gradients:
        call = self.checker
        program = self.forward.backend.planner.backward(self.forward.program, kind)
        wants_data, wants_weights = BACKWARD_KINDS[kind]
        data: Tensors = dict.fromkeys(INPUT_GRADIENTS)
        if wants_data:
            for name, of_input in INPUT_GRADIENTS.items():
                if of_input in call.shapes:
                    data[name] = empty(call.shapes[of_input], _FLOAT32)

        scratch = borrow_scratch(program.scratch_bytes)
        memory = {
            "scratch": scratch,
            "weights": self.packed.memory,
            "transposed": self.packed.transposed,
        }
        arrays = as_bases(program, {**self.tensors, **upstream, **data, **memory})
        run(program, arrays, call.steps, call.steps, call.batch)

        totals = earlier
        if wants_weights:
            layouts = self.forward.backend.weight_layouts
            totals = {
                name: earlier[name].copy() if earlier else empty(form.shape, _FLOAT32)
                for name, form in layouts.items()
            }
            for name, parts in program.gradient_parts(scratch, call.batch).items():
                store_gradient(parts, totals[name], layouts[name], earlier is not None)
        return_scratch(scratch)
        return Gradients(**data, native=totals, of=self.packed.weights, transpose=transpose)
