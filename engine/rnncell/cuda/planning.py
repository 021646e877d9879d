"""Which kernels a cell gets, and which of them runs a call of a given size."""

from functools import cached_property, lru_cache

from rnncell.cuda import costs
from rnncell.cuda.compiler import Kernel
from rnncell.cuda.machine import Machine
from rnncell.cuda.phases import Form
from rnncell.cuda.regimes import Resident, Stepwise, resident_kernel, stepwise_kernels
from rnncell.cuda.tiling import Limits, Tiling, tilings

# A tiling takes a second or two to compile, so a cell gets only the best for each of these.
_BATCHES, _STEPS = (1, 16, 64, 256), 50


@lru_cache(256)
def chosen_tilings(form: Form, limits: Limits) -> tuple[Tiling, ...]:
    """Empty where R does not fit a team's registers."""

    def cost(tiling: Tiling, batch: int) -> float:
        teams = costs.likely_teams(form, tiling, limits)
        return costs.resident(form, tiling, limits, teams, _STEPS, batch)

    fitting = list(tilings(form, limits))
    best = (min(fitting, key=lambda tiling: cost(tiling, batch)) for batch in _BATCHES if fitting)
    return tuple(dict.fromkeys(best))


class Planner:
    def __init__(self, machine: Machine, form: Form, exact: bool) -> None:
        self._machine, self._form, self._exact = machine, form, exact
        self._tilings = chosen_tilings(form, machine.limits)

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel that a call of any size may need."""
        resident = [resident_kernel(self._form, tiling) for tiling in self._tilings]
        return resident + stepwise_kernels(self._form, self._machine.limits.threads)

    @cached_property
    def _regimes(self) -> list[Resident | Stepwise]:
        resident = [Resident(self._machine, self._form, tiling) for tiling in self._tilings]
        return [*resident, Stepwise(self._machine, self._form, self._exact)]

    def fastest(self, steps: int, batch: int) -> Resident | Stepwise:
        return min(self._regimes, key=lambda regime: regime.cost(steps, batch))
