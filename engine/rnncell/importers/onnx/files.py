"""Loads an ONNX file as one self-contained model, in which no name stands for two tensors."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import onnx
import onnx.inliner
from onnx import external_data_helper

from rnncell.errors import ModelFileError
from rnncell.graphs.analysis.structure import all_tensors, subgraphs
from rnncell.importers.limits import SizeBudget

_NODE_BYTES = 1024  # roughly what a node takes once it is read


def load_model(path: Path, budget: SizeBudget) -> onnx.ModelProto:
    return parse_model(path.read_bytes(), path.absolute().parent, budget)


def parse_model(data: bytes, folder: Path | None, budget: SizeBudget) -> onnx.ModelProto:
    """External data is looked for in `folder`. Without one it is refused."""
    model = onnx.load_model_from_string(data)
    if not model.graph.node:
        raise ModelFileError("it begins like an ONNX model, but has no graph")
    if model.functions:
        budget.spend(_inlined_bytes(model), "its functions written out")
        model = onnx.inliner.inline_local_functions(model)
        del model.functions[:]
    _load_external_data(model.graph, folder, budget)
    make_names_unique(model.graph)
    return model


def _inlined_bytes(model: onnx.ModelProto) -> int:
    """What inlining adds. Functions that call each other twice double it at each level."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def of_function(key: tuple[str, str, str]) -> int:
        if key not in functions:
            return 0
        body = functions[key]
        return int(body.ByteSize()) + _NODE_BYTES * len(body.node) + of_calls(body.node)

    def of_calls(nodes: Iterable[onnx.NodeProto]) -> int:
        direct = sum(of_function((node.domain, node.op_type, node.overload)) for node in nodes)
        return direct + sum(of_calls(subgraph.node) for subgraph in subgraphs(nodes))

    return of_calls(model.graph.node)


def _load_external_data(graph: onnx.GraphProto, folder: Path | None, budget: SizeBudget) -> None:
    seen = set()
    for tensor in filter(external_data_helper.uses_external_data, all_tensors(graph)):
        if folder is None:
            raise ModelFileError(
                f"the tensor {tensor.name!r:.200} is external data, in another file; make one file "
                "of them with `rnnserve convert`, or send the model with `rnnserve push`"
            )
        try:  # onnx refuses links, and locations outside the folder
            location = external_data_helper.ExternalDataInfo(tensor).location
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except (onnx.checker.ValidationError, ValueError, OSError) as error:
            raise ModelFileError(
                f"its external data must be whole, in plain files in the model's folder: {error}"
            ) from None
        # Many tensors can point at the same bytes, so each data file counts once.
        data_file = (folder / location).resolve()
        if data_file not in seen:
            seen.add(data_file)
            budget.file_bytes += data_file.stat().st_size
        budget.spend(len(tensor.raw_data), f"{tensor.name!r:.200}")


def make_names_unique(graph: onnx.GraphProto) -> None:
    """Each branch is a scope of its own, so two may use one name. The later one is renamed."""
    if any(subgraphs(graph.node)):
        _rename(graph, {}, set())


def _rename(graph: onnx.GraphProto, outer: dict[str, str], taken: set[str]) -> None:
    """`outer` maps the names of the enclosing graphs to what they have become."""
    defined = [value.name for value in graph.input]
    defined += [tensor.name for tensor in graph.initializer]
    defined += [name for node in graph.node for name in node.output if name]
    renamed = dict(outer)
    for name in dict.fromkeys(defined):
        unique = name
        while unique in taken:
            unique += f"#{len(taken)}"
        taken.add(unique)
        renamed[name] = unique

    for value in (*graph.input, *graph.output):
        value.name = renamed.get(value.name, value.name)
    for tensor in graph.initializer:
        tensor.name = renamed[tensor.name]
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for subgraph in subgraphs(graph.node):
        _rename(subgraph, renamed, taken)
