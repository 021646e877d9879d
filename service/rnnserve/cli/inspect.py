"""rnnserve inspect"""

import json
from typing import TYPE_CHECKING

import typer

from rnnserve.cli.common import DescriptorFile, DType, GraphFlag, JoinFlag, ModelFiles, Prefix
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import (
    audio_text,
    axes_note,
    in_flags,
    print_node_types,
    print_table,
    printable,
    shape_text,
    summary,
)

if TYPE_CHECKING:
    import rnncell


def inspect(
    files: ModelFiles,
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    graph: GraphFlag = False,
    join: JoinFlag = False,
) -> None:
    """Show what a model file holds, and what would be served. Exits with 1 if nothing would."""
    import rnncell

    named = NamedModel(files, join, descriptor, prefix, dtype, graph)
    named.check()
    if join:
        model = named.load(threads=1)
        assert isinstance(model, rnncell.Graph)
        _print_graph(model.description, "it is joined from several files")
    else:
        with named.failing():
            report = rnncell.inspect(files[0], prefix, descriptor, dtype, graph=graph)
        _print_report(report)
    suggestion = named.suggestion()
    if suggestion:
        typer.echo(f"\n{suggestion}")


def _print_report(report: rnncell.Report) -> None:
    typer.echo(f"Format: {report.format}")
    if report.tensors and not report.graph:  # a graph serves them all, and may have hundreds
        _print_tensors(report)
    if report.parts:
        typer.echo("\nRecurrent parts, by their --prefix:")
        print_table([(repr(name), part) for name, part in report.parts.items()], indent="  ")
    if report.descriptor:
        _print_cell(report.descriptor)
    elif report.graph:
        _print_graph(report.graph, report.why_no_cell)
    else:
        typer.echo(f"\nWould be refused: {printable(in_flags(str(report.refusal)))}")
        raise typer.Exit(1)


def _print_tensors(report: rnncell.Report) -> None:
    typer.echo("\nTensors:")
    rows = [
        (name, tensor.dtype, tensor.shape, "not served" if name in report.unused else "")
        for name, tensor in report.tensors.items()
    ]
    print_table(rows, indent="  ")


def _print_signature(signature: rnncell.Signature) -> None:
    rows = []
    for verb, specs in ("takes", signature.inputs), ("gives", signature.outputs):
        for name, spec in specs.items():
            note = "optional" if spec.is_optional else ""
            rows.append((verb, name, spec.dtype, shape_text(spec.shape), note))
    print_table(rows, indent="  ")


def _stream_text(graph: rnncell.GraphDescription) -> str:
    if graph.stream is None:
        return f"no, since {graph.why_no_stream}"
    frames = graph.stream_signature.frames

    def chunk(spec: rnncell.TensorSpec) -> str:
        return shape_text(("T", *spec.shape))

    x = chunk(frames.inputs[frames.main_input])
    out = chunk(frames.outputs[frames.main_output])
    return f"yes, x {x} gives out {out}; a frame runs on: {graph.stream.runs_on}"


def _print_graph(graph: rnncell.GraphDescription, why_no_cell: str | None) -> None:
    typer.echo(f"\nWould serve: a graph of {graph.nodes:,} nodes, {graph.parameters:,} parameters")
    _print_signature(graph.signature)
    states = ", ".join(f"{name} <- {output}" for name, output in graph.states.items())
    if graph.why_no_states:
        states = f"none, since {graph.why_no_states}"
    facts = {
        "states": states or "none",
        "runs on": f"{graph.runs_on}, since {graph.why}",
        "streams": _stream_text(graph),
        "not a cell": why_no_cell,
    }
    if graph.descriptor.audio:
        facts["audio"] = audio_text(graph.descriptor.audio)
        del facts["states"]  # a run takes none
    for label, fact in facts.items():
        typer.echo(printable(in_flags(f"  {label}: {fact}")))
    print_node_types(graph)
    fields = graph.descriptor.stated_fields()
    if fields:
        typer.echo("\nDescriptor:")
        print_table([(field, json.dumps(value)) for field, value in fields.items()], indent="  ")


def _print_cell(descriptor: rnncell.Descriptor) -> None:
    import rnncell
    from rnnserve.models.served import stream_refusal

    typer.echo(f"\nWould serve: {summary(dict(descriptor))}")
    cell = rnncell.Cell(descriptor)
    _print_signature(cell.signature)
    causes = {"streams": stream_refusal(cell), "backward": descriptor.backward_refusal}
    for feature, cause in causes.items():
        typer.echo(f"  {feature}: {f'no, since {cause}' if cause else 'yes'}")
    typer.echo(f"\n{axes_note(descriptor.activation_format)}")

    always = descriptor.model_dump(mode="json", include={"dtype", "activation_format"})
    fields = descriptor.model_dump(mode="json", exclude_defaults=True) | always
    typer.echo("\nDescriptor:")
    rows_of_fields = []
    for field, value in fields.items():
        if field.endswith("_layers") and isinstance(value, list):
            for index, layer in enumerate(getattr(descriptor, field)):
                details = {"type": layer.type} | value[index]
                rows_of_fields.append((f"{field}.{index}", json.dumps(details)))
        else:
            rows_of_fields.append((field, json.dumps(value)))
    print_table(rows_of_fields, indent="  ")
