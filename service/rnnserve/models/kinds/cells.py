"""A cell's outline is its descriptor, and its contents are its weights by name."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import rnncell
from rnnserve.models.kinds.outline import Outline
from rnnserve.support.settings import Settings

_FORMS_KEPT = 2  # a worker keeps weights as they were given, and packed for the kernels


class CellOutline(Outline):
    type = "cell"
    has_fixed_names = True
    has_slow_costs = False

    def __init__(self, stored: str) -> None:
        self.stored = stored
        self._descriptor = rnncell.Descriptor.model_validate_json(stored)
        shapes = rnncell.weight_shapes(self._descriptor)
        self.weight_bytes = 4 * sum(map(math.prod, shapes.values()))
        self.held_bytes = _FORMS_KEPT * self.weight_bytes

    @cached_property
    def weightless(self) -> rnncell.Cell:
        return rnncell.Cell(self._descriptor)

    @property
    def signature(self) -> rnncell.Signature:
        return self.weightless.signature

    def details(self) -> dict[str, Any]:
        return {
            "descriptor": self._descriptor.model_dump(mode="json"),
            "warnings": self.weightless.warnings,
        }

    def check_device(self, device: str) -> None:
        _ = self.weightless  # refuses what only a cell can tell is wrong
        if device != "cpu":
            rnncell.Cell(self._descriptor, device=device)

    def is_compiled(self, backward: bool, device: str) -> bool:
        return rnncell.is_compiled(self._descriptor, backward, device)

    def load_cached(self, backward: bool, device: str) -> bool:
        return rnncell.load_cached(self._descriptor, backward, device)

    def precompile(self, backward: bool, device: str) -> None:
        rnncell.precompile(self._descriptor, backward, device)

    def check_contents(self, contents: Mapping[str, object]) -> None:
        rnncell.Weights(self._descriptor, contents)

    def build(
        self, contents: Mapping[str, object], earlier: rnncell.Model | None, settings: Settings
    ) -> tuple[rnncell.Cell, int]:
        if isinstance(earlier, rnncell.Cell) and earlier.descriptor == self._descriptor:
            cell = earlier  # whose plans serve every version
        else:
            cell = rnncell.Cell(self._descriptor, device=settings.device)
        cell = cell.with_weights(contents)
        return cell, self.weight_bytes + cell.packed_nbytes
