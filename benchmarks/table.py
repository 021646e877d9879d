"""Results, and their Markdown."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]


@dataclass
class Table:
    """Rows of figures by column name. A column that a row lacks shows as a dash."""

    title: str
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def summarize(
        self, column: str, label: str = "all shapes", where: Callable[[Row], bool] = lambda _: True
    ) -> None:
        """Note the geometric mean and the range of a column, over the rows that have it."""
        values = [row[column] for row in self.rows if column in row and where(row)]
        if values:
            mean, low, high = map(_text, (geometric_mean(values), min(values), max(values)))
            self.notes.append(
                f"{column}, {label} ({len(values)}): geometric mean **{mean}**, {low} to {high}"
            )

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, *([_text(row.get(c, "-")) for c in columns] for row in self.rows)]
        widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
        numeric = [any(isinstance(row.get(c), int | float) for row in self.rows) for c in columns]
        rule = ["-" * (w - 1) + (":" if n else "-") for w, n in zip(widths, numeric, strict=True)]
        lines.insert(1, rule)

        def line(cells: Iterable[str]) -> str:
            aligned = zip(cells, widths, numeric, strict=True)
            return f"| {' | '.join(c.rjust(w) if n else c.ljust(w) for c, w, n in aligned)} |"

        parts = [
            f"**{self.title}**",
            "\n".join(map(line, lines)),
            "\n".join(f"- {note}" for note in self.notes),
        ]
        return "\n\n".join(filter(None, parts))


def microseconds(seconds: dict[str, float]) -> Row:
    return {f"{name} µs": value * 1e6 for name, value in seconds.items()}


def _text(value: object) -> str:
    """Three significant digits at least."""
    if not isinstance(value, float):
        return str(value)
    if abs(value) < 0.01:
        return f"{value:.2e}" if value else "0"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"
