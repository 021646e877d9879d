"""The programs and the memory of calls of one exact size."""

from dataclasses import dataclass
from functools import cached_property

from rnncell.cpu.planning.memory import Region
from rnncell.cpu.planning.planner import Planner
from rnncell.cpu.planning.program import Program
from rnncell.cpu.targets import CACHE_LINE
from rnncell.model.calls.kinds import BACKWARD_KINDS, check_kind


@dataclass(frozen=True)
class Needs:
    """Sizes include one cache line to spare, so a caller's buffer may start anywhere."""

    planner: Planner
    steps: int
    batch: int
    threads: int

    @cached_property
    def can_train(self) -> bool:
        return self.planner.network.descriptor.backward_refusal is None

    def program(self, kind: str, train: bool = True, observe: bool = False) -> Program:
        check_kind(kind, ("forward", *BACKWARD_KINDS))
        forward = self.planner.forward(self.steps, self.batch, self.threads, observe, train=train)
        return forward if kind == "forward" else self.planner.backward(forward, kind)

    def _largest(self, kind: str) -> Program:
        if kind != "forward":
            return self.program(kind)
        modes = (False, True) if self.can_train else (False,)
        programs = (self.program(kind, train, observe=True) for train in modes)
        return max(programs, key=lambda program: program.scratch_bytes)

    def scratch_size(self, kind: str) -> int:
        return self._largest(kind).scratch_bytes + CACHE_LINE

    def scratch_regions(self, kind: str) -> list[Region]:
        return self._largest(kind).scratch_regions()

    def workspace_size(self) -> int:
        return self.program("forward").workspace_bytes + CACHE_LINE if self.can_train else 0

    def workspace_regions(self) -> list[Region]:
        return self.program("forward").workspace_regions() if self.can_train else []
