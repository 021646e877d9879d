"""What commands print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import typer


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey: names come from users' files."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def summary(descriptor: Mapping[str, Any]) -> str:
    text = "{num_layers} x {direction} {kind}, {input_size} -> {hidden_size}".format_map(descriptor)
    if around := len(descriptor["input_layers"]) + len(descriptor["output_layers"]):
        text += f", {around} more layer{'s' * (around > 1)}"
    return text


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"
