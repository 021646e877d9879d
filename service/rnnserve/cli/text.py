"""What commands print."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    import rnncell


# The engine's messages speak of its arguments, which a command's user knows as flags.
_FLAGS = {
    "a prefix": "--prefix",
    "A prefix": "--prefix",
    "prefix and the descriptor's": "--prefix and the --descriptor file's",
    "a dtype": "--dtype",
    "the dtype int8": "--dtype int8",
    "a graph was asked for": "a graph was asked for, by --graph or --descriptor",
    "and this is a graph": "and this is a graph, by its file, --graph or --descriptor",
    "a cell's descriptor": "a cell's --descriptor",
    "give the descriptor": "pass a --descriptor file that holds",
    "the descriptor's": "the --descriptor file's",
    "a descriptor": "a --descriptor file",
    "A descriptor": "A --descriptor file",
    "invalid descriptor: dtype": "invalid --dtype, or dtype in the --descriptor file",
    "invalid descriptor": "invalid --descriptor",
}
# A quoted name is the user's own, so it is matched whole, and stays as it is.
_QUOTED_OR_ARGUMENT = re.compile(rf"(?<!\w)(?:'[^']*'|(?:{'|'.join(_FLAGS)})\b)")


def in_flags(message: str) -> str:
    return _QUOTED_OR_ARGUMENT.sub(lambda match: _FLAGS.get(match[0], match[0]), message)


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey: names come from users' files."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo(indent + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def print_node_types(graph: rnncell.GraphDescription) -> None:
    """Which recurrent nodes a narrow dtype applies to."""
    if graph.node_types:
        dtype = graph.descriptor.dtype
        typer.echo(f"\nRecurrent nodes in {dtype}:")
        rows = [
            (node.label, f"no, since {node.why_unchanged}" if node.why_unchanged else "yes")
            for node in graph.node_types
        ]
        print_table(rows, indent="  ")


def summary(descriptor: Mapping[str, Any]) -> str:
    text = "{num_layers} x {direction} {kind}, {input_size} -> {hidden_size}".format_map(descriptor)
    others = len(descriptor["input_layers"]) + len(descriptor["output_layers"])
    if others == 1:
        text += ", 1 more layer"
    elif others > 1:
        text += f", {others} more layers"
    return text


def shape_text(shape: Sequence[object]) -> str:
    return f"({', '.join(map(str, shape))})"


def audio_text(audio: rnncell.Audio) -> str:
    text = f"{audio.rate:,} Hz in hops of {audio.hop} samples"
    return f"{text}, with a delay of {audio.latency}" if audio.gives_samples else text


def axes_note(activation_format: str) -> str:
    """Weights alone do not tell which way round a model takes its input, so the user is told."""
    if activation_format == "packed":
        return "x is packed in blocks."
    axes = {"tnc": "time-major, (T, N, ...)", "ntc": "batch first, (N, T, ...)"}
    other = "ntc" if activation_format == "tnc" else "tnc"
    return (
        f"x is {axes[activation_format]}. To make it {axes[other]}, "
        f'pass a --descriptor file that holds {{"activation_format": "{other}"}}.'
    )


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
