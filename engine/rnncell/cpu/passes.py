"""Forward and backward on the CPU, for callers who leave the memory to the engine."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy import empty  # `np.empty` would take a fifth longer
from numpy.typing import NDArray

from rnncell.cpu.execution import (
    Packed,
    borrow_scratch,
    in_slots,
    return_scratch,
    run,
    store_gradient,
)
from rnncell.cpu.float16 import convert_float16
from rnncell.cpu.planning.memory import SLOTS, allocate
from rnncell.cpu.planning.needs import Needs
from rnncell.cpu.planning.planner import BACKWARD_KINDS, Planner, check_backward
from rnncell.cpu.planning.program import Program
from rnncell.cpu.runtime.pool import TEAM
from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout
from rnncell.model.number_types import Floats, as_float32, as_indices, set_float16_converter
from rnncell.model.shapes import Shape, Shapes, floats, row_lengths
from rnncell.model.tensors import weight_shapes
from rnncell.model.weights.native import Weights
from rnncell.results import Gradients, Result

set_float16_converter(convert_float16)

_FLOAT32 = np.dtype(np.float32)
_BACKWARD_SLOTS = (None,) * (len(SLOTS) - SLOTS.index("transposed"))


@dataclass(frozen=True, slots=True)
class _Call:
    """All that follows from the shape of x. A tensor that the cell lacks has no shape."""

    program: Program
    steps: int
    batch: int
    attention: Shape | None
    y: Shape
    out: Shape | None
    h: Shape
    c: Shape | None


def _prepare(
    planner: Planner, shapes: Shapes, x_shape: Shape, threads: int, train: bool, observe: bool
) -> _Call:
    descriptor, (steps, batch) = shapes.descriptor, shapes.sizes(x_shape)
    shape = partial(shapes.of, steps=steps, batch=batch)
    if train:
        program = planner.forward(steps, batch, threads, observe, train=True)
    else:
        program = planner.inference(steps, batch, threads, observe)
    return _Call(
        program,
        steps,
        batch,
        attention=shape("attention") if descriptor.attention else None,
        y=shape("y"),
        out=shape("out") if descriptor.output_layers else None,
        h=shape("h0"),
        c=shape("c0") if descriptor.kind == "lstm" else None,
    )


@dataclass(frozen=True)
class Tape:
    """What a training forward leaves for backward. The inputs in it are its own copies."""

    passes: "Passes"
    call: _Call
    packed: Packed
    tensors: dict[str, NDArray[Any] | None]


class Passes:
    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.planner = Planner(descriptor)
        self._shapes = Shapes(descriptor)
        self._gate_names = self.planner.network.slots[len(SLOTS) :]
        self._weight_layouts = {n: layout(descriptor, n) for n in weight_shapes(descriptor)}
        self._as_x: Any = as_indices if descriptor.takes_ids else as_float32
        self._out_type = np.dtype(np.int64) if descriptor.gives_ids else _FLOAT32
        self._call = lru_cache(512)(partial(_prepare, self.planner, self._shapes))

    def require(self, feature: str) -> None:
        if feature == "backward":
            check_backward(self.descriptor)

    def compile(self, backward: bool) -> None:
        self.planner.compile(backward)

    def load_cached(self, backward: bool) -> bool:
        return all(kernel.load_cached() for kernel in self.planner.kernels(backward))

    def is_compiled(self, backward: bool) -> bool:
        return all(kernel.is_compiled for kernel in self.planner.kernels(backward))

    def needs(self, steps: int, batch: int, threads: int) -> Needs:
        return Needs(self.planner, steps, batch, threads)

    @property
    def work(self) -> int:
        return self.planner.network.load.work

    @property
    def packed_nbytes(self) -> int:
        return self.planner.network.store.arena.nbytes

    def pack(self, weights: Weights) -> Packed:
        return Packed(self.planner.network, weights)

    def forward(
        self,
        packed: Packed,
        threads: int,
        x: Any,
        h0: Any,
        c0: Any,
        lengths: Any,
        attention: Any,
        train: bool,
        gates: bool | list[str],
    ) -> Result:
        # A single step takes a few microseconds, so this is written out flat.
        x = self._as_x("x", x)
        call = self._call(x.shape, threads, train, bool(gates))
        program = call.program
        if h0 is not None:
            h0 = floats("h0", h0, call.h)
        if c0 is not None:
            c0 = floats("c0", c0, call.c)
        if lengths is not None:
            lengths = row_lengths(lengths, call.batch)
        if attention is not None:
            attention = floats("attention", attention, call.attention)
        elif call.attention:
            raise TensorError(f"this cell needs attention, of shape {call.attention}")

        y, h_n = empty(call.y, _FLOAT32), empty(call.h, _FLOAT32)
        c_n = empty(call.c, _FLOAT32) if call.c else None
        out = empty(call.out, self._out_type) if call.out else y
        result, workspace = Result(y, out, h_n, c_n), None
        if train:
            x, lengths, attention = (a if a is None else a.copy() for a in (x, lengths, attention))
            workspace = allocate(program.workspace_bytes)
            kept = {"x": x, "lengths": lengths, "attention": attention, "workspace": workspace}
            result.tape = Tape(self, call, packed, kept)

        scratch = borrow_scratch(program.scratch_bytes)
        arrays: tuple[Any, ...] = (
            program.image, TEAM.memory, scratch, lengths, workspace, packed.memory,
            x, attention, h0, c0, y, out, h_n, c_n,
        )  # fmt: skip
        if gates:
            result.gates = self._empty_gates(call, gates)
            arrays += (*_BACKWARD_SLOTS, *map(result.gates.get, self._gate_names))
        run(program, arrays, call.steps, call.steps, call.batch)
        return_scratch(scratch)
        return result

    def _empty_gates(self, call: _Call, wanted: bool | list[str]) -> dict[str, Floats]:
        names = wanted if isinstance(wanted, list) else self._gate_names
        if not all(name in self._gate_names for name in names):
            known = ", ".join(self._gate_names)
            raise TensorError(
                f"gates must be a bool, or a list of {known:.600}; got {wanted!r:.80}"
            )
        return {n: empty(self._shapes.of(n, call.steps, call.batch), _FLOAT32) for n in names}

    def backward(
        self, tape: Tape, given: dict[str, Any], kind: str, earlier: dict[str, Floats] | None
    ) -> Gradients:
        """`given` holds the gradients that come in. The weights' include `earlier`, if any."""
        call, packed = tape.call, tape.packed
        program = self.planner.backward(call.program, kind)
        wants_data, wants_weights = BACKWARD_KINDS[kind]
        shapes = {"dy": call.y, "dout": call.out, "dh_n": call.h, "dc_n": call.c}
        named = {n: floats(n, value, shapes[n]) for n, value in given.items() if value is not None}

        data: dict[str, Floats] = {}
        if wants_data:
            x_shape = self._shapes.of("x", call.steps, call.batch)
            wanted = {"dx": x_shape, "dh0": call.h, "dc0": call.c, "dattention": call.attention}
            data = {name: empty(shape, _FLOAT32) for name, shape in wanted.items() if shape}
        scratch = borrow_scratch(program.scratch_bytes)
        memory = {"scratch": scratch, "weights": packed.memory, "transposed": packed.transposed}
        arrays = in_slots(program, tape.tensors | named | data | memory)
        run(program, arrays, call.steps, call.steps, call.batch)

        totals, adds = earlier, earlier is not None
        if wants_weights:
            totals = {
                name: earlier[name].copy() if earlier else empty(form.shape, _FLOAT32)
                for name, form in self._weight_layouts.items()
            }
            for name, parts in program.gradient_parts(scratch, call.batch).items():
                store_gradient(parts, totals[name], self._weight_layouts[name], adds)
        return_scratch(scratch)
        dx, dh0, dc0, dattention = map(data.get, ("dx", "dh0", "dc0", "dattention"))
        return Gradients(dx, dh0, dc0, dattention, totals, packed.weights)
