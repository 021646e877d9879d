"""The two ways to run a layer's recurrence, as the host sees them."""

from typing import NamedTuple

import numpy as np

from rnncell.cuda import costs, resident, stepwise
from rnncell.cuda.compiler import Kernel
from rnncell.cuda.machine import Array, Machine, Rows
from rnncell.cuda.packing import Layer
from rnncell.cuda.phases import Form
from rnncell.cuda.tiling import Tiling


class Call(NamedTuple):
    """What the layers of one forward share. A frame is one row at one step."""

    steps: int
    batch: int
    frame_strides: tuple[int, int]  # of a step and of a row
    h0: Array | None
    c0: Array | None
    lengths: Array | None
    attention: Array | None
    h_n: Array
    c_n: Array | None


def resident_kernel(form: Form, tiling: Tiling) -> Kernel:
    shared = tiling.shared_floats(form)
    return Kernel(resident.kernel, (form, tiling), tiling.threads, tiling.blocks, shared)


def stepwise_kernels(form: Form, threads: int) -> list[Kernel]:
    phases = range(len(form.products))
    return [Kernel(stepwise.kernel, (form, phase, threads), threads) for phase in phases]


class Resident:
    """One launch. The teams share out the rows, and each runs its own through all steps."""

    def __init__(self, machine: Machine, form: Form, tiling: Tiling) -> None:
        kernel = resident_kernel(form, tiling)
        self._machine, self._form, self.tiling = machine, form, tiling
        self._launch = machine.load(kernel)
        self.teams = max(machine.teams(kernel) // form.directions, 1)  # for each direction

    def cost(self, steps: int, batch: int) -> float:
        return costs.resident(
            self._form, self.tiling, self._machine.limits, self.teams, steps, batch
        )

    def __call__(self, call: Call, index: int, layer: Layer, z: Array, y: Array) -> None:
        steps, batch, strides, h0, c0, lengths, attention, h_n, c_n = call
        tiling, directions = self.tiling, self._form.directions
        teams = min(-(-batch // tiling.rows), self.teams)
        weights = layer.matrices[0], layer.matrices[-1], layer.constants
        tensors = h0, c0, lengths, attention, y, h_n, c_n
        self._launch(
            (tiling.blocks, teams, directions),
            (z, *weights, *tensors, index, steps, batch, *strides, teams),
        )


class Stepwise:
    """For each phase of each step, a product in cuBLAS and one kernel for all the rest."""

    def __init__(self, machine: Machine, form: Form, exact: bool) -> None:
        self._machine, self._form, self._exact = machine, form, exact
        self._threads = machine.limits.threads
        self._launches = [machine.load(each) for each in stepwise_kernels(form, self._threads)]

    def cost(self, steps: int, batch: int) -> float:
        return costs.stepwise(self._form, self._exact, steps, batch)

    def __call__(self, call: Call, index: int, layer: Layer, z: Array, y: Array) -> None:
        form, machine, batch = self._form, self._machine, call.batch
        own = slice(index * form.directions, (index + 1) * form.directions)

        def empty(width: int) -> Array:
            return machine.arrays.empty((form.directions, batch, width), np.float32)

        def started(final: Array, initial: Array | None) -> Array:
            final[own] = 0 if initial is None else initial[own]
            return final[own]

        h, between = started(call.h_n, call.h0), empty(form.hidden_size)
        carry = empty(form.hidden_size) if call.c_n is None else started(call.c_n, call.c0)
        phases = []
        parts = zip(form.products, layer.matrices, (h, between), self._launches, strict=False)
        for (units, gates, depth), matrix, source, launch in parts:
            sums = empty(units * gates)
            product = Rows(source, depth, batch * depth), matrix, sums, depth, self._exact
            grid = -(-batch * units // self._threads), 1, form.directions
            tensors = z, sums, layer.constants, call.lengths, call.attention, h, carry, between, y
            phases.append(
                (product, launch, grid, (*tensors, call.steps, batch, *call.frame_strides))
            )
        for done in range(call.steps):
            for product, launch, grid, arguments in phases:
                machine.multiply(*product)
                launch(grid, (*arguments, done))
