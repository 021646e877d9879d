"""A file as one ONNX model, for a `Graph`, and the cells that can run its recurrent nodes."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from rnncell.errors import DescriptorError, Error, ModelFileError, listed
from rnncell.graphs import saved
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.importers import formats
from rnncell.importers.limits import SizeBudget
from rnncell.importers.onnx import recurrent
from rnncell.importers.onnx.files import parse_model
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.source import Arrays, Fields
from rnncell.model.descriptor import Descriptor


class GraphFile(NamedTuple):
    format: str
    model: onnx.ModelProto  # self-contained, and no name stands for two tensors
    onnx_bytes: bytes
    descriptor: GraphDescriptor


def read_path(path: Path, fields: Fields) -> GraphFile:
    """`fields` are those of the user's descriptor. Each replaces a saved graph's own."""
    format_name = formats.format_name(path)
    if format_name == "saved graph":
        return read_bytes(path.read_bytes(), fields)
    if format_name == "ONNX":
        data = path.read_bytes()
        model = parse_model(data, path.absolute().parent, SizeBudget(len(data)))
    elif format_name == "Keras":
        from rnncell.importers import keras  # here, since it imports h5py

        model = keras.to_onnx(path)
    else:
        raise ModelFileError(
            f"a graph needs an architecture, which ONNX and Keras files have; this is a "
            f"{format_name} file"
        )
    return _graph_file(format_name, model, fields)


def read_bytes(data: bytes, fields: Fields) -> GraphFile:
    """A saved graph, or a self-contained ONNX file. Nothing in it can make us open a path."""
    if saved.is_saved_graph(data):
        stored, onnx_bytes = saved.parse(data)
        model = parse_model(onnx_bytes, None, SizeBudget(len(onnx_bytes)))
        descriptor = graph_descriptor(stored.stated_fields() | fields)
        return GraphFile("saved graph", model, onnx_bytes, descriptor)
    if not data.startswith(formats.ONNX_START):
        found = f"bytes that begin {data[:16]!r}" if data else "no bytes"
        raise ModelFileError(f"expected a saved graph or an ONNX file, got {found}")
    return _graph_file("ONNX", parse_model(data, None, SizeBudget(len(data))), fields)


def _graph_file(format_name: str, model: onnx.ModelProto, fields: Fields) -> GraphFile:
    onnx_bytes = model.SerializeToString(deterministic=True)
    return GraphFile(format_name, model, onnx_bytes, graph_descriptor(fields))


def graph_descriptor(fields: Fields) -> GraphDescriptor:
    foreign = fields.keys() - GraphDescriptor.model_fields
    if foreign:
        raise DescriptorError(
            f"a graph's descriptor has {listed(GraphDescriptor.model_fields)}, and no "
            f"{listed(sorted(map(str, foreign)))}"
        )
    return GraphDescriptor(**fields)


def recurrent_cells(model: onnx.ModelProto) -> Mapping[str, tuple[Descriptor, Arrays]]:
    """For each top-level float32 node that a cell can run, by the first result that it names."""
    if not any(node.op_type in recurrent.OPERATORS for node in model.graph.node):
        return {}
    try:
        graph = FoldedGraph(model, SizeBudget(model.ByteSize()))
    except Error:
        return {}
    cells = {}
    for node in graph.nodes:
        if node.op in recurrent.OPERATORS and not node.attributes.get("layout"):
            try:
                draft = recurrent.draft(node, graph)
                descriptor = Descriptor(**draft.fields)
            except Error:
                continue
            if graph.constants[node.inputs[1]].dtype == np.float32:
                cells[next(filter(None, node.outputs))] = descriptor, draft.arrays
    return cells
