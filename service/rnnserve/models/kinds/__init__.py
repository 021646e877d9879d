"""All that differs between cells and graphs. The rest of the service sees an `Outline`.

outline   what is asked of each kind
cells, graphs   their answers
files   tells the kinds' files apart, and reads them
"""

import json
from functools import lru_cache

import rnncell
from rnnserve.models.kinds.cells import CellOutline
from rnnserve.models.kinds.graphs import GraphOutline
from rnnserve.models.kinds.outline import Outline

__all__ = ["Outline", "from_stored", "outline_of"]


@lru_cache(maxsize=2048)
def from_stored(stored: str) -> Outline:
    is_graph = json.loads(stored).get("type") == "graph"  # a cell's descriptor has no such field
    return GraphOutline(stored) if is_graph else CellOutline(stored)


def outline_of(model: rnncell.Model | rnncell.Descriptor | rnncell.GraphDescription) -> Outline:
    if isinstance(model, rnncell.Descriptor | rnncell.GraphDescription):
        return from_stored(model.model_dump_json())
    if isinstance(model, rnncell.Graph):
        return outline_of(model.description)
    assert isinstance(model, rnncell.Cell)
    return outline_of(model.descriptor)
