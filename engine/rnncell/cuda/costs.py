"""Rough times in microseconds, fitted to a Hopper GPU. They only choose between kernels."""

import math

from rnncell.cuda.phases import Form, Product
from rnncell.cuda.tiling import Tiling

_CYCLES = 1980  # in a microsecond
_SCHEDULERS = 128  # threads that a processor issues an instruction for at once

# Cycles that an exchange takes by itself, and for each value that a block receives.
_LINKS = {"block": (150, 0.0), "cluster": (400, 0.1), "mailbox": (1200, 0.2)}


def resident(form: Form, tiling: Tiling, teams: int, steps: int, batch: int) -> float:
    """`teams` run at once in each direction."""
    rounds = math.ceil(batch / (teams * tiling.rows))
    step = sum(_phase_cycles(product, tiling) for product in form.products)
    loading = tiling.threads * tiling.registers(form) / 8
    return (loading + rounds * (steps * step + 1500)) / _CYCLES


def _phase_cycles(product: Product, tiling: Tiling) -> float:
    loads = tiling.rows * tiling.quads(product)
    columns, levels = tiling.units * product.gates, math.log2(tiling.lanes)
    swaps = tiling.rows * columns + product.gates * (math.log2(tiling.copies) - 1)
    instructions = loads * (4 * columns + 1) + 4 * swaps + 20 * product.gates + 30
    issue = math.ceil(tiling.threads / _SCHEDULERS) * instructions
    reading = tiling.threads / 32 * loads * 3
    latency, each = _LINKS[tiling.link]
    return max(issue, reading) + 25 * levels + latency + each * tiling.rows * tiling.span


def stepwise(form: Form, exact: bool, steps: int, batch: int) -> float:
    def phase(product: Product) -> float:
        weights = form.directions * math.prod(product)
        return max(15, 6 + weights * max(1 / 7e5, batch / (2e7 if exact else 1e8)))

    return 30 + steps * sum(map(phase, form.products))
