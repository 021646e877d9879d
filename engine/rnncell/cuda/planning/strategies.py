"""The two ways to run a layer's recurrence, as the host sees them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.kernels import resident, stepwise
from rnncell.cuda.machines.base import Array, Machine, StridedMatrices
from rnncell.cuda.packing import PackedLayer
from rnncell.cuda.planning import costs
from rnncell.cuda.spec import CellSpec, ceil_div
from rnncell.cuda.tiling import Tiling


class GpuCall(NamedTuple):
    """What the layers of one forward share. A frame is one row at one step."""

    steps: int
    batch: int
    frame_strides: tuple[int, int]  # of a step and of a row
    tensors: Mapping[str, Array]  # the inputs beside x that were given, and the final states


def resident_kernel(spec: CellSpec, tiling: Tiling) -> KernelSpec:
    shared = tiling.shared_floats(spec)
    return KernelSpec(resident.kernel, (spec, tiling), tiling.threads, tiling.blocks, shared)


def stepwise_kernels(spec: CellSpec, threads: int) -> list[KernelSpec]:
    phases = range(len(spec.phases))
    return [KernelSpec(stepwise.kernel, (spec, phase, threads), threads) for phase in phases]


class Resident:
    """One launch. The clusters share out the rows, and each runs its own through all steps."""

    def __init__(self, machine: Machine, spec: CellSpec, tiling: Tiling) -> None:
        kernel = resident_kernel(spec, tiling)
        self._limits = machine.limits
        self._spec = spec
        self._tiling = tiling
        self._launch = machine.load(kernel)
        self._clusters = max(machine.clusters(kernel) // spec.directions, 1)  # for each direction

    def cost(self, steps: int, batch: int) -> float:
        return costs.resident(self._spec, self._tiling, self._limits, self._clusters, steps, batch)

    def run(self, call: GpuCall, layer: PackedLayer, z: Array, y: Array) -> None:
        """Fill y, and the layer's final states, from z: the layer's product with its input."""
        clusters = min(ceil_div(call.batch, self._tiling.rows), self._clusters)
        grid = self._tiling.blocks, clusters, self._spec.directions
        weights = layer.step_matrices[0], layer.step_matrices[-1], layer.constants
        inputs = [call.tensors.get(name) for name in resident.INPUTS]
        states = [call.tensors.get(name) for name in resident.FINAL_STATES]
        sizes = layer.scan.layer, call.steps, call.batch, *call.frame_strides, clusters
        self._launch(grid, (z, *weights, *inputs, y, *states, *sizes))


class Stepwise:
    """For each phase of each step, a product in cuBLAS and one kernel for all the rest."""

    def __init__(self, machine: Machine, spec: CellSpec, exact: bool) -> None:
        self._machine = machine
        self._spec = spec
        self._exact = exact
        self._threads = machine.limits.threads
        self._launches = [machine.load(each) for each in stepwise_kernels(spec, self._threads)]

    def cost(self, steps: int, batch: int) -> float:
        return costs.stepwise(self._spec, self._exact, steps, batch)

    def run(self, call: GpuCall, layer: PackedLayer, z: Array, y: Array) -> None:
        """Fill y, and the layer's final states, from z: the layer's product with its input."""
        spec = self._spec
        scans = slice(layer.scan.state, layer.scan.state + spec.directions)

        def empty(width: int) -> Array:
            return self._machine.arrays.empty((spec.directions, call.batch, width), np.float32)

        def running_state(initial: Array | None, final: Array) -> Array:
            """The layer's part of the final state, which starts as the initial one."""
            final[scans] = 0 if initial is None else initial[scans]
            return final[scans]

        h = running_state(call.tensors.get("h0"), call.tensors["h_n"])
        if spec.kind == "lstm":
            carry = running_state(call.tensors.get("c0"), call.tensors["c_n"])
        else:
            carry = empty(spec.hidden_size)
        between = empty(spec.hidden_size)  # from the first phase to the second
        inputs = [call.tensors.get(name) for name in stepwise.INPUTS]
        sizes = call.steps, call.batch, *call.frame_strides

        phases = []
        for index, phase in enumerate(spec.phases):
            operand = between if index else h
            operands = StridedMatrices(operand, phase.depth, call.batch * phase.depth)
            sums = empty(phase.units * phase.gates)
            product = operands, layer.step_matrices[index], sums, phase.depth, self._exact
            grid = ceil_div(call.batch * phase.units, self._threads), 1, spec.directions
            arguments = z, sums, layer.constants, *inputs, h, carry, between, y, *sizes
            phases.append((product, self._launches[index], grid, arguments))
        for steps_done in range(call.steps):
            for product, launch, grid, arguments in phases:
                self._machine.multiply(*product)
                launch(grid, (*arguments, steps_done))


Strategy = Resident | Stepwise
