"""Forward on a GPU: the transfers, and the layers one after another."""

import math
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from rnncell.cuda import refusal
from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.machines.base import Array, Machine, StridedMatrices
from rnncell.cuda.packing import GpuWeights, pack
from rnncell.cuda.planning.planner import GpuPlanner
from rnncell.cuda.planning.strategies import GpuCall, Strategy
from rnncell.cuda.spec import CellSpec
from rnncell.errors import TensorError
from rnncell.model.calls.arguments import CallChecker, Converters, Tensors, check_lengths
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout
from rnncell.model.number_types import as_float32, as_indices
from rnncell.model.tensors import STATES, weight_shapes
from rnncell.model.weights.native import Weights
from rnncell.results import Result

_MAX_FRAMES = 2**31 - 1  # cuBLAS counts rows in 32 bits


class GpuBackend:
    def __init__(self, machine: Machine, descriptor: Descriptor) -> None:
        self._descriptor = descriptor
        self._machine = machine
        exact = descriptor.dtype == "float32"
        self._planner = GpuPlanner(machine, CellSpec.of(descriptor), exact)

    @property
    def converters(self) -> Converters:
        machine = self._machine

        def floats(name: str, value: object) -> Array:
            """They stay where they are, on the GPU or on the host."""
            return machine.adopt(name, value) if machine.holds(value) else as_float32(name, value)

        def integers(name: str, value: object) -> Array:
            """They come to the host, where their values can be checked."""
            if machine.holds(value):
                with machine.current():
                    value = machine.download(machine.view(name, value))
            return as_indices(name, value)

        return Converters(floats, integers)

    @cached_property
    def work(self) -> int:
        return sum(map(math.prod, weight_shapes(self._descriptor).values()))

    @property
    def packed_nbytes(self) -> int:
        return 4 * self.work

    def require(self, feature: str) -> NoReturn:
        raise refusal(feature)

    def binding(self, *_: Any, **__: Any) -> NoReturn:
        raise refusal("bindings, and so has no scratch or workspace sizes")

    def compile(self, backward: bool) -> None:
        with self._machine.current():
            for kernel in self._kernels(backward):
                self._machine.load(kernel)

    def load_cached(self, backward: bool) -> bool:
        return self.is_compiled(backward)  # only `compile` reads this device's cache

    def is_compiled(self, backward: bool) -> bool:
        return all(map(self._machine.has_loaded, self._kernels(backward)))

    def _kernels(self, backward: bool) -> list[KernelSpec]:
        if backward:
            raise refusal("backward")
        return self._planner.kernels

    def pack(self, weights: Weights) -> GpuWeights:
        with self._machine.current():
            return pack(self._machine, weights)

    def plan(self, call: CallChecker, threads: int, train: bool, observe: bool) -> GpuForward:
        if train:
            raise refusal("backward (train=True)")
        if observe:
            raise refusal("gates=True")
        frames = call.steps * call.batch
        if frames > _MAX_FRAMES:
            raise TensorError(f"x has {frames} frames, and a GPU takes {_MAX_FRAMES}")
        with self._machine.current():
            strategy = self._planner.fastest(call.steps, call.batch)
        return GpuForward(self._machine, self._descriptor, call, strategy)


class GpuForward:
    """A forward pass of one size."""

    def __init__(
        self, machine: Machine, descriptor: Descriptor, call: CallChecker, strategy: Strategy
    ) -> None:
        self._machine = machine
        self._descriptor = descriptor
        self._strategy = strategy
        self._steps = call.steps
        self._batch = call.batch
        self._final_shapes = {
            final: call.shapes[final] for final in STATES.values() if final in call.shapes
        }
        is_batch_major = descriptor.activation_format == "ntc"
        self._frame_strides = (1, call.steps) if is_batch_major else (call.batch, 1)

    def shortcut(self) -> None:
        """Python's share of a call is small beside a launch."""

    def run(self, packed: GpuWeights, x: Array, inputs: Tensors, gates: tuple[str, ...]) -> Result:
        """The results are where x is: on the GPU, or in numpy arrays."""
        machine = self._machine
        if "lengths" in inputs:
            check_lengths(inputs["lengths"], self._steps)
        with machine.current():
            tensors = {name: self._on_machine(array) for name, array in inputs.items()}
            outputs = {name: self._empty(shape) for name, shape in self._final_shapes.items()}
            call = GpuCall(self._steps, self._batch, self._frame_strides, tensors | outputs)
            outputs["y"] = self._run_in_any_format(packed, call, self._on_machine(x))
            if not machine.holds(x):
                outputs = {name: machine.download(array) for name, array in outputs.items()}
        return Result(outputs["y"], outputs["y"], outputs["h_n"], outputs.get("c_n"))

    def _on_machine(self, array: Any) -> Array:
        return array if self._machine.holds(array) else self._machine.upload(array)

    def _empty(self, shape: tuple[int, ...]) -> Array:
        return self._machine.arrays.empty(shape, np.float32)

    def _run_in_any_format(self, packed: GpuWeights, call: GpuCall, x: Array) -> Array:
        """The kernels take frames in either order, but not the packed format."""
        if self._descriptor.activation_format != "packed":
            return self._run_layers(packed, call, x)
        x_layout = layout(self._descriptor, "x", call.steps, call.batch)
        y_layout = layout(self._descriptor, "y", call.steps, call.batch)
        plain = self._empty(x_layout.plain_shape)
        x_layout.blocked_view(plain)[...] = x
        return y_layout.blocked_view(self._run_layers(packed, call, plain)).copy()

    def _run_layers(self, packed: GpuWeights, call: GpuCall, x: Array) -> Array:
        descriptor = self._descriptor
        frames = call.steps * call.batch
        if not frames:
            for initial, final in STATES.items():
                if final in call.tensors:
                    call.tensors[final][...] = call.tensors.get(initial, 0)
            return self._empty((*x.shape[:2], descriptor.y_size))

        directions = descriptor.directions
        width = descriptor.state_size
        z = self._empty((directions, frames, packed.layers[0].input_matrix.shape[1]))
        source = StridedMatrices(x, descriptor.input_size, direction_stride=0)
        for layer in packed.layers:
            scan = layer.scan
            exact = scan.input_dtype == "float32"
            self._machine.multiply(source, layer.input_matrix, z, scan.input_size, exact)
            y = self._empty((*x.shape[:2], directions * width))
            self._strategy.run(call, layer, z, y)
            if scan.joins and descriptor.direction == "bidirectional_sum":
                y = y[..., :width] + y[..., width:]
            source = StridedMatrices(y, y.shape[2], direction_stride=0 if scan.joins else width)
        return y
