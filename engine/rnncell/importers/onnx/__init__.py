"""ONNX models.

`graph` folds the constants, and `fusions` makes one node of what exporters spell in several.
`trace` then runs the rest on tags in place of values (`tags`), so that it sees where each element
goes, however an exporter chose to transpose and reshape. The nodes that compute become layers
(`layers`) and recurrent layers (`recurrent`).
"""

from functools import partial
from pathlib import Path

import onnx

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.recurrent import find_parts
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.onnx.model import draft_model
from rnncell.importers.source import Source


def read(path: Path) -> Source:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.node:
        raise ModelFileError("it begins like an ONNX model, but has no graph")
    try:  # onnx refuses links, and locations outside the folder
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (onnx.checker.ValidationError, ValueError, OSError) as error:
        raise ModelFileError(
            f"its external data must be whole, in plain files in the model's folder: {error}"
        ) from None
    graph = FoldedGraph(model)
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
        dense_is_transposed=None,
    )
