"""ONNX models.

`files` loads a model, `graph` folds its constants, and `fusions` makes one node of what exporters
spell in several. `model` then has `tracing` find out which chain of layers the rest is.
"""

from functools import partial
from pathlib import Path

from onnx import ModelProto

from rnncell.importers.drafts.modules import find_parts
from rnncell.importers.limits import SizeBudget
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.files import load_model, parse_model
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.onnx.model import draft_model
from rnncell.importers.source import Source


def read(path: Path) -> Source:
    budget = SizeBudget(path.stat().st_size)
    return _source(load_model(path, budget), budget)


def read_bytes(data: bytes) -> Source:
    """External data is refused."""
    budget = SizeBudget(len(data))
    return _source(parse_model(data, None, budget), budget)


def _source(model: ModelProto, budget: SizeBudget) -> Source:
    graph = FoldedGraph(model, budget)
    parts = {
        node.name: partial(recurrent.draft, node, graph)
        for node in graph.nodes
        if node.op in recurrent.OPERATORS
    }
    return Source(
        "ONNX",
        graph.initializers,
        parts or find_parts(graph.initializers),
        partial(draft_model, graph),
        partial(draft_model, graph, headless=True),
        dense_is_transposed=None,
    )
