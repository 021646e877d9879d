"""The chart of our lead on each shape."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks import machine
from benchmarks.table import Table


def draw(tables: Sequence[Table], path: Path) -> None:
    """One bar for each row of each table; the tables hold the same shapes."""
    names = [row["shape"] for row in tables[0].rows]
    figure = Figure(figsize=(9, 1.5 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    places, height = np.arange(len(names)), 0.8 / len(tables)
    for index, table in enumerate(tables):
        leads = [row["lead"] for row in table.rows]
        bars = axes.barh(places + index * height, leads, height, align="edge", label=table.title)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(places + 0.4, names, fontsize=8)
    axes.set_ylim(len(names), -0.2)
    axes.set_xlabel("times as fast as the fastest of PyTorch, ONNX Runtime and OpenVINO")
    axes.set_title(f"rnncell in float32 on {machine.cpu_name()}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(tables), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
