"""Which kernels a cell gets, and which of them runs a call of a given size."""

from functools import cached_property, lru_cache, partial

from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.machines.base import Machine
from rnncell.cuda.planning import costs
from rnncell.cuda.planning.strategies import (
    Resident,
    Stepwise,
    Strategy,
    resident_kernel,
    stepwise_kernels,
)
from rnncell.cuda.spec import CellSpec
from rnncell.cuda.tiling import Limits, Tiling, tilings

# A tiling takes a second or two to compile, so a cell gets only the best for each of these.
_BATCHES = (1, 16, 64, 256)
_STEPS = 50


@lru_cache(256)
def chosen_tilings(spec: CellSpec, limits: Limits) -> tuple[Tiling, ...]:
    """Empty where the recurrent weights do not fit a cluster's registers."""

    def cost(tiling: Tiling, batch: int) -> float:
        clusters = costs.likely_clusters(spec, tiling, limits)
        return costs.resident(spec, tiling, limits, clusters, _STEPS, batch)

    fitting = list(tilings(spec, limits))
    if not fitting:
        return ()
    best = [min(fitting, key=partial(cost, batch=batch)) for batch in _BATCHES]
    return tuple(dict.fromkeys(best))


class GpuPlanner:
    def __init__(self, machine: Machine, spec: CellSpec, exact: bool) -> None:
        self._machine = machine
        self._spec = spec
        self._exact = exact
        self._tilings = chosen_tilings(spec, machine.limits)

    @property
    def kernels(self) -> list[KernelSpec]:
        """Every kernel that a call of any size may need."""
        resident = [resident_kernel(self._spec, tiling) for tiling in self._tilings]
        return resident + stepwise_kernels(self._spec, self._machine.limits.threads)

    @cached_property
    def _strategies(self) -> list[Strategy]:
        resident = [Resident(self._machine, self._spec, tiling) for tiling in self._tilings]
        return [*resident, Stepwise(self._machine, self._spec, self._exact)]

    def fastest(self, steps: int, batch: int) -> Strategy:
        return min(self._strategies, key=lambda strategy: strategy.cost(steps, batch))
