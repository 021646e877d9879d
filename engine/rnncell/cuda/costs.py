"""Rough times in microseconds, estimated from a Hopper GPU's rates and latencies.

They only choose between kernels.
"""

import math

from rnncell.cuda.phases import Form, Product
from rnncell.cuda.tiling import Limits, Tiling

_CYCLES = 1980  # in a microsecond
_REGISTERS = 65536  # of a processor
_OTHER_REGISTERS = 90  # of a thread, beside its weights
_SCHEDULERS = 128  # threads that a processor issues an instruction for at once

# Cycles that an exchange takes by itself, and for each value that a block receives.
_LINKS = {"block": (150, 0.0), "cluster": (400, 0.1)}


def likely_teams(form: Form, tiling: Tiling, limits: Limits) -> int:
    """For each direction, before the compiler has said how many registers a thread takes."""
    registers = tiling.registers(form) + _OTHER_REGISTERS
    blocks = max(_REGISTERS // (tiling.threads * registers), 1) * limits.processors
    return max(blocks // (tiling.blocks * form.directions), 1)


def resident(
    form: Form, tiling: Tiling, limits: Limits, teams: int, steps: int, batch: int
) -> float:
    """At most `teams` run at once in each direction."""
    tiles = math.ceil(batch / tiling.rows)
    sharing = math.ceil(min(tiles, teams) * form.directions * tiling.blocks / limits.processors)
    threads = sharing * tiling.threads  # on one processor
    step = sum(_phase_cycles(product, tiling, threads) for product in form.products)
    loading = threads * tiling.registers(form) / 8
    return (loading + math.ceil(tiles / teams) * (steps * step + 1500)) / _CYCLES


def _phase_cycles(product: Product, tiling: Tiling, threads: int) -> float:
    loads = tiling.rows * tiling.quads(product)
    columns, levels = tiling.units * product.gates, math.log2(tiling.lanes)
    swaps = tiling.rows * columns + product.gates * (math.log2(tiling.copies) - 1)
    instructions = loads * (4 * columns + 1) + 4 * swaps + 20 * product.gates + 30
    issue = math.ceil(threads / _SCHEDULERS) * instructions
    reading = threads / 32 * loads * 3
    latency, each = _LINKS[tiling.link]
    return max(issue, reading) + 25 * levels + latency + each * tiling.rows * tiling.span


def stepwise(form: Form, exact: bool, steps: int, batch: int) -> float:
    def phase(product: Product) -> float:
        weights = form.directions * math.prod(product)
        return max(15, 6 + weights * max(1 / 7e5, batch / (2e7 if exact else 1e8)))

    return 30 + steps * sum(map(phase, form.products))
