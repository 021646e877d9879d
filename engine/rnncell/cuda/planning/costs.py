"""Rough times in microseconds, estimated from a Hopper GPU's rates and latencies.

They only choose between kernels.
"""

import math

from rnncell.cuda.spec import CellSpec, PhaseShape
from rnncell.cuda.tiling import Limits, Tiling

_CYCLES_PER_MICROSECOND = 1980
_PROCESSOR_REGISTERS = 65536
_OTHER_REGISTERS = 90  # of a thread, beside its weights
_ISSUE_WIDTH = 128  # threads that a processor issues an instruction for at once
_TILE_CYCLES = 1500  # to start and finish a tile of rows

# Cycles that an all-gather takes by itself, and for each value that a block receives.
_GATHER_CYCLES = {"block": (150, 0.0), "cluster": (400, 0.1)}


def likely_clusters(spec: CellSpec, tiling: Tiling, limits: Limits) -> int:
    """How many run at once in each direction, before the compiler has assigned the registers."""
    block_registers = tiling.threads * (tiling.registers(spec) + _OTHER_REGISTERS)
    blocks = max(_PROCESSOR_REGISTERS // block_registers, 1) * limits.processors
    return max(blocks // (tiling.blocks * spec.directions), 1)


def resident(
    spec: CellSpec, tiling: Tiling, limits: Limits, clusters: int, steps: int, batch: int
) -> float:
    """At most `clusters` run at once in each direction."""
    tiles = math.ceil(batch / tiling.rows)
    blocks = min(tiles, clusters) * spec.directions * tiling.blocks
    threads = math.ceil(blocks / limits.processors) * tiling.threads  # on one processor
    loading = threads * tiling.registers(spec) / 8
    step = sum(_phase_cycles(phase, tiling, threads) for phase in spec.phases)
    running = math.ceil(tiles / clusters) * (steps * step + _TILE_CYCLES)
    return (loading + running) / _CYCLES_PER_MICROSECOND


def _phase_cycles(phase: PhaseShape, tiling: Tiling, threads: int) -> float:
    loads = tiling.rows * tiling.quads(phase)
    columns = tiling.units * phase.gates
    swaps = tiling.rows * columns + phase.gates * (math.log2(tiling.copies) - 1)
    instructions = loads * (4 * columns + 1) + 4 * swaps + 20 * phase.gates + 30
    issuing = math.ceil(threads / _ISSUE_WIDTH) * instructions
    reading = threads / 32 * loads * 3
    adding_up = 25 * math.log2(tiling.splits)
    latency, per_value = _GATHER_CYCLES[tiling.scope]
    receiving = per_value * tiling.rows * tiling.padded_units
    return max(issuing, reading) + adding_up + latency + receiving


def stepwise(spec: CellSpec, exact: bool, steps: int, batch: int) -> float:
    """A phase is bound by its launches, by reading its weights, or by multiplying."""
    multiply_adds_per_microsecond = 2e7 if exact else 1e8
    per_weight = max(1 / 7e5, batch / multiply_adds_per_microsecond)

    def phase_time(phase: PhaseShape) -> float:
        weights = spec.directions * phase.units * phase.gates * phase.depth
        return max(15, 6 + weights * per_weight)

    return 30 + steps * sum(map(phase_time, spec.phases))
