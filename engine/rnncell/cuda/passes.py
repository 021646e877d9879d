"""Forward on a GPU: checks, transfers, and the layers one after another."""

import math
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rnncell.cuda import refusal
from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.machines.base import Array, Machine, StridedMatrices
from rnncell.cuda.packing import GpuWeights, pack
from rnncell.cuda.planning.planner import GpuPlanner
from rnncell.cuda.planning.strategies import GpuCall
from rnncell.cuda.spec import CellSpec
from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout
from rnncell.model.number_types import as_float32
from rnncell.model.shapes import Shape, Shapes, check_lengths, floats, row_lengths
from rnncell.model.tensors import weight_shapes
from rnncell.model.weights.native import Weights
from rnncell.results import Result

_MAX_FRAMES = 2**31 - 1  # cuBLAS counts rows in 32 bits


class _Sizes(NamedTuple):
    """All that follows from the shape of x. A tensor that the cell lacks has no shape."""

    steps: int
    batch: int
    attention: Shape | None
    h: Shape
    c: Shape | None
    recur: Any


class GpuBackend:
    def __init__(self, machine: Machine, descriptor: Descriptor) -> None:
        self.descriptor, self._machine = descriptor, machine
        self._planner = GpuPlanner(
            machine, CellSpec.of(descriptor), exact=descriptor.dtype == "float32"
        )
        self._shapes = Shapes(descriptor)
        self._sizes = lru_cache(512)(self._prepare)

    def require(self, feature: str) -> NoReturn:
        raise refusal(feature)

    def needs(self, steps: int, batch: int, threads: int) -> NoReturn:
        raise refusal("bindings, and so has no scratch or workspace sizes")

    def compile(self, backward: bool) -> None:
        with self._machine.current():
            for kernel in self._kernels(backward):
                self._machine.load(kernel)

    def load_cached(self, backward: bool) -> bool:
        return self.is_compiled(backward)  # only `compile` reads this cache

    def is_compiled(self, backward: bool) -> bool:
        return all(map(self._machine.has_loaded, self._kernels(backward)))

    def _kernels(self, backward: bool) -> list[KernelSpec]:
        if backward:
            self.require("backward")
        return self._planner.kernels

    @cached_property
    def work(self) -> int:
        return sum(map(math.prod, weight_shapes(self.descriptor).values()))

    @property
    def packed_nbytes(self) -> int:
        return 4 * self.work

    def pack(self, weights: Weights) -> GpuWeights:
        with self._machine.current():
            return pack(self._machine, weights)

    def _prepare(self, x_shape: Shape) -> _Sizes:
        descriptor, (steps, batch) = self.descriptor, self._shapes.sizes(x_shape)
        if steps * batch > _MAX_FRAMES:
            raise TensorError(f"x has {steps * batch} frames, and a GPU takes {_MAX_FRAMES}")
        attention = self._shapes.of("attention", steps, batch) if descriptor.attention else None
        h = self._shapes.of("h0", steps, batch)
        c = self._shapes.of("c0", steps, batch) if descriptor.kind == "lstm" else None
        return _Sizes(steps, batch, attention, h, c, self._planner.fastest(steps, batch))

    def forward(
        self,
        packed: GpuWeights,
        threads: int,
        x: Any,
        h0: Any,
        c0: Any,
        lengths: Any,
        attention: Any,
        train: bool,
        gates: bool | list[str],
    ) -> Result:
        """The results are where x is: on the GPU, or in numpy arrays."""
        if train or gates:
            raise refusal("backward (train=True)" if train else "gates=True")
        machine = self._machine
        with machine.current():
            stays = machine.holds(x)
            x = self._floats("x", x)
            sizes = self._sizes(x.shape)
            call = self._call(sizes, h0, c0, lengths, attention)
            y, h_n, c_n = (
                self._formatted(packed, call, sizes.recur, x),
                call.tensors["h_n"],
                call.tensors["c_n"],
            )
            if not stays:
                y, h_n, c_n = (a if a is None else machine.download(a) for a in (y, h_n, c_n))
        return Result(y, y, h_n, c_n)

    def _floats(self, name: str, value: object) -> Array:
        if self._machine.holds(value):
            return self._machine.adopt(name, value)
        return self._machine.upload(as_float32(name, value))

    def _call(self, sizes: _Sizes, h0: Any, c0: Any, lengths: Any, attention: Any) -> GpuCall:
        machine, steps, batch = self._machine, sizes.steps, sizes.batch
        if h0 is not None:
            h0 = floats("h0", h0, sizes.h, self._floats)
        if c0 is not None:
            c0 = floats("c0", c0, sizes.c, self._floats)
        if attention is not None:
            attention = floats("attention", attention, sizes.attention, self._floats)
        elif sizes.attention:
            raise TensorError(f"this cell needs attention, of shape {sizes.attention}")
        if lengths is not None:
            if machine.holds(lengths):
                lengths = machine.download(machine.view("lengths", lengths))
            lengths = row_lengths(lengths, batch)
            check_lengths(lengths, steps)
            lengths = machine.upload(lengths)
        h_n = machine.arrays.empty(sizes.h, np.float32)
        c_n = machine.arrays.empty(sizes.c, np.float32) if sizes.c else None
        strides = (1, steps) if self.descriptor.activation_format == "ntc" else (batch, 1)
        return GpuCall(
            steps,
            batch,
            strides,
            {
                "h0": h0,
                "c0": c0,
                "lengths": lengths,
                "attention": attention,
                "h_n": h_n,
                "c_n": c_n,
            },
        )

    def _formatted(self, packed: GpuWeights, call: GpuCall, recur: Any, x: Array) -> Array:
        """The kernels take frames in either order, but not blocks."""
        if self.descriptor.activation_format != "packed":
            return self._stack(packed, call, recur, x)
        x_layout, y_layout = (layout(self.descriptor, n, call.steps, call.batch) for n in "xy")
        plain = self._machine.arrays.empty(x_layout.plain_shape, np.float32)
        x_layout.blocked_view(plain)[...] = x
        return y_layout.blocked_view(self._stack(packed, call, recur, plain)).copy()

    def _stack(self, packed: GpuWeights, call: GpuCall, recur: Any, x: Array) -> Array:
        descriptor, machine, frames = self.descriptor, self._machine, call.steps * call.batch
        empty, directions, size = machine.arrays.empty, descriptor.directions, descriptor.state_size
        if not frames:
            for final, initial in (
                (call.tensors["h_n"], call.tensors["h0"]),
                (call.tensors["c_n"], call.tensors["c0"]),
            ):
                if final is not None:
                    final[...] = 0 if initial is None else initial
            return empty((*x.shape[:2], descriptor.y_size), np.float32)

        z = empty((directions, frames, packed.layers[0].input_matrix.shape[1]), np.float32)
        source = StridedMatrices(x, descriptor.input_size, 0)
        for layer in packed.layers:
            exact = layer.scan.input_dtype == "float32"
            machine.multiply(source, layer.input_matrix, z, layer.scan.input_size, exact)
            y = empty((*x.shape[:2], directions * size), np.float32)
            recur.run(call, layer, z, y)
            joins = layer.scan.joins
            if joins and descriptor.direction == "bidirectional_sum":
                y = y[..., :size] + y[..., size:]
            source = StridedMatrices(y, y.shape[2], 0 if joins else size)
        return y
