"""A graph's outline is its description, and its contents are the bytes of the saved graph."""

from functools import cached_property
from typing import Any

import rnncell
from rnncell.graphs.limits import KEPT_BYTES
from rnnserve.models.kinds.outline import Outline
from rnnserve.support.settings import Settings


def graph_limits(settings: Settings) -> rnncell.GraphLimits:
    return rnncell.GraphLimits(settings.graph_timeout, settings.graph_memory())


class GraphOutline(Outline):
    type = "graph"
    has_fixed_names = False
    has_slow_costs = True

    def __init__(self, stored: str) -> None:
        self.stored = stored
        self._description = rnncell.GraphDescription.model_validate_json(stored)
        self.weight_bytes = 4 * self._description.parameters
        self.held_bytes = self._description.nbytes

    @cached_property
    def signature(self) -> rnncell.Signature:
        return self._description.signature

    def details(self) -> dict[str, Any]:
        description = self._description
        warnings = [description.why_no_states] if description.why_no_states else []
        warnings += [
            f"{description.descriptor.dtype} does not apply to {node.label}: {node.why_unchanged}"
            for node in description.node_types
            if node.why_unchanged
        ]
        return {
            "descriptor": description.descriptor.stated_fields(),
            "warnings": warnings,
            "runs_on": description.runs_on,
            "why": description.why,
        }

    def check_device(self, device: str) -> None:
        if device != "cpu":
            raise rnncell.UnsupportedError(
                f"device {device!r} does not run graphs: serve this model on the CPU"
            )

    def is_compiled(self, backward: bool, device: str) -> bool:
        return rnncell.Graph.is_compiled(self._description)

    def load_cached(self, backward: bool, device: str) -> bool:
        return rnncell.Graph.load_cached(self._description)

    def precompile(self, backward: bool, device: str) -> None:
        rnncell.Graph.precompile(self._description)

    def check_contents(self, contents: bytes) -> None:
        """A graph has a description only once it has been loaded somewhere."""

    def build(
        self, contents: bytes, earlier: rnncell.Model | None, settings: Settings
    ) -> tuple[rnncell.Graph, int]:
        self.check_device(settings.device)
        graph = rnncell.Graph.from_bytes(contents, limits=graph_limits(settings))
        return graph, graph.nbytes

    def kept_after(self, cost: rnncell.Cost) -> int:
        """ONNX Runtime's arena grows by doubling, and shrinks only after a large call."""
        return 2 * min(cost.nbytes, KEPT_BYTES)
