"""rnnserve inspect"""

import json
from typing import TYPE_CHECKING

import typer

from rnnserve.cli.common import DescriptorFile, ModelFile, Prefix, failing_on
from rnnserve.cli.text import axes_note, print_table, printable, summary

if TYPE_CHECKING:
    import rnncell


def inspect(file: ModelFile, prefix: Prefix = None, descriptor: DescriptorFile = None) -> None:
    """Show what a model file holds, and what would be served. Exits with 1 if nothing would."""
    import rnncell

    with failing_on(rnncell.Error):
        report = rnncell.inspect(file, prefix, descriptor)
    typer.echo(f"Format: {report.format}\n\nTensors:")
    print_table(
        [
            (name, tensor.dtype, tensor.shape, "not served" if name in report.unused else "")
            for name, tensor in report.tensors.items()
        ],
        indent="  ",
    )
    if report.parts:
        typer.echo("\nRecurrent parts, by their --prefix:")
        print_table([(repr(name), part) for name, part in report.parts.items()], indent="  ")
    if report.descriptor:
        _print_served(report.descriptor)
    else:
        typer.echo(f"\nWould be refused: {printable(str(report.refusal))}")
        raise typer.Exit(1)


def _print_served(descriptor: "rnncell.Descriptor") -> None:
    import rnncell
    from rnnserve.models.served import stream_refusal

    typer.echo(f"\nWould serve: {summary(dict(descriptor))}")
    cell = rnncell.Cell(descriptor)
    rows = []
    for verb, specs in ("takes", cell.signature.inputs), ("gives", cell.signature.outputs):
        for name, spec in specs.items():
            shape = f"({', '.join(map(str, spec.shape))})"
            rows.append((verb, name, spec.dtype, shape, "optional" if spec.is_optional else ""))
    print_table(rows, indent="  ")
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
