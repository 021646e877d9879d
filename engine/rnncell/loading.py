"""Models from files, modules and uploads, and reports of what a file holds."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from rnncell.cell import Cell
from rnncell.errors import DescriptorError, Error, ModelFileError, TensorError
from rnncell.graph import Graph
from rnncell.graphs import saved as saved_graphs
from rnncell.graphs.audio import shipped
from rnncell.graphs.description import GraphDescription
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import DEFAULT_LIMITS, UNSIZED_SECONDS, GraphLimits
from rnncell.importers.choice import Choice
from rnncell.importers.formats import format_name, open_source, reading, translating
from rnncell.importers.kinds import AsGraph, Wishes, choose_kind
from rnncell.importers.options import DescriptorLike, read_options
from rnncell.importers.source import Arrays, Draft, Source
from rnncell.model.descriptor import Descriptor
from rnncell.model.signature import TensorSpec
from rnncell.model.weights import saved
from rnncell.model.weights.native import Weights, relaid

_READER_BYTES = 2**30  # of address space, for the libraries that reading and compiling load
_COPIES_OF_UPLOAD = 16  # that parsing, tracing and ONNX Runtime may make between them


def load(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    graph: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    limits: GraphLimits = DEFAULT_LIMITS,
) -> Cell | Graph:
    """The model in a saved, safetensors, npz, PyTorch, ONNX or Keras file.

    It is a cell if the file is one, and otherwise a graph. `graph`, or a graph's descriptor, asks
    for a graph. A cell's descriptor, a `device`, or a `prefix` that picks one recurrent part, asks
    for a cell. A `dtype` is for either kind.
    """
    wishes = Wishes.read(descriptor, graph, prefix, dtype, device)
    kind = _kind_of(path, wishes)
    if isinstance(kind, AsGraph):
        return Graph(path, wishes.graph_fields, threads, limits=limits)
    try:
        return _cell(kind, dtype, threads, device)
    except TensorError as error:
        raise ModelFileError(f"{path}: {error}") from None


def from_torch(
    module: object,
    example: object,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    graph: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    limits: GraphLimits = DEFAULT_LIMITS,
) -> Cell | Graph:
    """The model that a `torch.nn.Module` computes in evaluation mode. The module is not changed.

    `example` is a tensor to call it with, or a tuple of arguments. The rest is as in `load`.
    """
    from rnncell.importers import onnx  # here, since these import onnx and torch
    from rnncell.importers.pytorch.export import export

    wishes = Wishes.read(descriptor, graph, None, dtype, device)
    data = export(module, example)
    kind = choose_kind(partial(onnx.read_bytes, data), "ONNX", wishes)
    if isinstance(kind, AsGraph):
        return Graph.from_bytes(data, wishes.graph_fields, threads, limits=limits)
    return _cell(kind, dtype, threads, device)


def _cell(choice: Choice, dtype: str | None, threads: int | None, device: str) -> Cell:
    descriptor, arrays = _typed(choice, dtype)
    cell = Cell(descriptor, threads, device)
    if arrays:
        cell.set_weights(arrays)
    return cell


def read(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    graph: bool = False,
) -> tuple[Descriptor, Arrays] | tuple[GraphDescriptor, bytes]:
    """What `load` makes its model of: a cell's arrays, or a graph's self-contained ONNX file.

    Nothing is compiled, and neither is checked yet.
    """
    wishes = Wishes.read(descriptor, graph, prefix, dtype)
    kind = _kind_of(path, wishes)
    if isinstance(kind, Choice):
        return _typed(kind, dtype)
    from rnncell.importers.onnx import whole  # here, since it imports onnx

    with reading(path):
        file = whole.read_path(Path(path), wishes.graph_fields)
    return file.descriptor, file.onnx_bytes


def join(
    models: Sequence[str | os.PathLike[str] | Graph],
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    threads: int | None = None,
    limits: GraphLimits = DEFAULT_LIMITS,
) -> Graph:
    """One graph of several files or graphs, in which each one's output feeds the next one."""
    data = saved_graphs.dump(*read_joined(models, descriptor, dtype))
    return Graph.from_bytes(data, None, threads, limits=limits)


def read_joined(
    models: Sequence[str | os.PathLike[str] | Graph],
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
) -> tuple[GraphDescriptor, bytes]:
    """What `join` makes its graph of, as `read` gives it. Nothing is compiled."""
    from rnncell.graphs.audio.joining import joined  # here, since these import onnx
    from rnncell.importers.onnx import whole

    if not isinstance(models, list | tuple) or len(models) < 2:
        raise ModelFileError(f"join takes a list of two models or more, got {models!r:.200}")
    files = []
    for each in models:
        if isinstance(each, Graph):
            files.append(whole.read_bytes(each.to_bytes(), {}))
        elif isinstance(each, str | os.PathLike):
            with reading(each):
                files.append(whole.read_path(Path(each), {}))
        else:
            raise ModelFileError(f"join takes files and graphs, got a {type(each).__name__}")
    wishes = whole.graph_descriptor(Wishes.read(descriptor, graph=True, dtype=dtype).graph_fields)
    with translating():
        model, chosen = joined([(file.model, file.descriptor) for file in files], wishes)
    return chosen, model.SerializeToString(deterministic=True)


def suggested_descriptor(*paths: str | os.PathLike[str]) -> str | None:
    """The name of the shipped descriptor that fits a file, or several that are to be joined.

    It goes by their inputs' names and shapes. A graph that takes audio already gets none.
    """
    return shipped.fitting_descriptor(*map(_inputs_of, paths))


def descriptor_advice(paths: Sequence[str | os.PathLike[str]]) -> str | None:
    """As a sentence for the command line, which also knows one file of several."""
    return shipped.advice_on(*map(_inputs_of, paths))


def _inputs_of(path: str | os.PathLike[str]) -> Mapping[str, TensorSpec]:
    """Empty for a file that no shipped descriptor could fit. Loading it will give any error."""
    from rnncell.graphs.analysis.interface import Interface  # here, since these import onnx
    from rnncell.importers.onnx import whole

    with suppress(Error), reading(path):
        if format_name(Path(path)) in ("ONNX", "saved graph"):
            file = whole.read_path(Path(path), {})
            if not file.descriptor.audio:
                return Interface(file.model, file.descriptor).inputs
    return {}


def _kind_of(path: str | os.PathLike[str], wishes: Wishes) -> Choice | AsGraph:
    with reading(path):
        return choose_kind(partial(open_source, Path(path)), format_name(Path(path)), wishes)


def _typed(choice: Choice, dtype: str | None) -> tuple[Descriptor, Arrays]:
    typed = choice.descriptor if dtype is None else choice.descriptor.replace(dtype=dtype)
    return typed, relaid(choice.arrays, choice.descriptor, typed)


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Report:
    """What a file holds, and what `load` would do: give a cell, give a graph, or refuse."""

    format: str
    tensors: Mapping[str, TensorInfo]
    parts: Mapping[str, str]  # each recurrent part, by the prefix that picks it, in a few words
    descriptor: Descriptor | None = None  # of the cell
    unused: tuple[str, ...] = ()  # the tensors that this prefix or descriptor leaves out
    graph: GraphDescription | None = None  # which says how the graph runs, and why
    why_no_cell: str | None = None  # for a graph
    refusal: str | None = None


def inspect(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    graph: bool = False,
) -> Report:
    """Look at a file as `load` would. Only an unreadable file or descriptor is an error.

    A cell's kernels are not compiled. A graph is loaded, since only that tells how it runs.
    """
    wishes = Wishes.read(descriptor, graph, prefix, dtype)
    if not wishes.ask_for_graph:
        read_options(wishes.fields)
    with reading(path):
        report = Report(format_name(Path(path)), {}, {})
    source = cache(partial(open_source, Path(path)))
    unreadable = None
    if report.format != "saved graph":
        try:
            with reading(path):
                report = _contents(source())
        except Error as error:  # what the reader of cells refuses may still be a graph
            unreadable = error
    try:
        return _with_verdict(report, path, choose_kind(source, report.format, wishes), wishes)
    except Error as error:
        if unreadable and (report.format != "ONNX" or str(error) == str(unreadable)):
            raise unreadable from unreadable.__cause__
        return replace(report, refusal=str(error).removeprefix(f"{path}: "))


def _contents(source: Source) -> Report:
    return Report(
        source.format,
        {name: TensorInfo(each.shape, each.dtype.name) for name, each in source.tensors.items()},
        {name: _summary(make_draft) for name, make_draft in source.parts.items()},
    )


def _summary(make_draft: Callable[[], Draft]) -> str:
    try:
        with translating():
            fields = make_draft().fields
    except Error as error:
        return f"cannot be served alone: {error}"
    return "{num_layers} x {direction} {kind}, {input_size} -> {hidden_size}".format_map(fields)


def _with_verdict(
    report: Report, path: str | os.PathLike[str], kind: Choice | AsGraph, wishes: Wishes
) -> Report:
    if isinstance(kind, AsGraph):
        description = Graph(path, wishes.graph_fields, threads=1).description
        return replace(report, graph=description, why_no_cell=kind.why)
    descriptor, arrays = _typed(kind, wishes.dtype)
    if arrays:
        Weights(descriptor, arrays)
    return replace(report, descriptor=descriptor, unused=kind.unused)


class Upload(NamedTuple):
    data: bytes  # a saved cell, or a saved graph
    description: GraphDescription | None  # of a graph


def read_upload(
    data: bytes,
    descriptor: Mapping[str, Any] | None = None,
    *,
    graph: bool = False,
    limits: GraphLimits = DEFAULT_LIMITS,
) -> Upload:
    """Read and plan a saved graph or an ONNX file that is not trusted, and choose its kind.

    That happens in another process, which is killed at the limits. It opens no path that the file
    or the descriptor names, and it leaves a graph's kernels in the disk cache.
    """
    from rnncell.graphs.running.process import CappedProcess

    if not isinstance(descriptor, Mapping | None):
        raise DescriptorError(f"a descriptor must map fields to values, got {descriptor!r:.60}")
    wishes = Wishes.read(descriptor, graph)
    process = CappedProcess(limits.memory + _COPIES_OF_UPLOAD * len(data) + _READER_BYTES)
    try:
        seconds = limits.seconds or UNSIZED_SECONDS
        return process.call(seconds, _read_upload, bytes(data), wishes, limits)
    finally:
        process.kill()


def _read_upload(data: bytes, wishes: Wishes, limits: GraphLimits) -> Upload:
    from rnncell.importers import onnx

    name = "saved graph" if saved_graphs.is_saved_graph(data) else "ONNX"
    kind = choose_kind(partial(onnx.read_bytes, data), name, wishes)
    if isinstance(kind, Choice):
        return Upload(saved.dump(kind.descriptor, Weights(kind.descriptor, kind.arrays)), None)
    graph = Graph.from_bytes(data, wishes.graph_fields, threads=1, limits=limits)
    return Upload(graph.to_bytes(), graph.description)
