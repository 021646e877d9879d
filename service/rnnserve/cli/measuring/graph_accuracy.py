"""What a graph's narrow number type costs and gains on a user's own input."""

from functools import partial
from typing import Any

import numpy as np
import typer

from rnncell import Graph
from rnnserve.cli.common import fail
from rnnserve.cli.measuring.accuracy import SECONDS, errors
from rnnserve.cli.measuring.timing import median_seconds
from rnnserve.cli.text import duration, print_node_types, print_table


def report(graph: Graph, inputs: dict[str, Any]) -> None:
    """Compare each output, and the time of a run, with the same graph's in float32."""
    exact = Graph.from_bytes(graph.to_bytes(), {"dtype": "float32"})
    expected = {name: array for name, array in exact.run(inputs).items() if array.size}
    if not expected or not all(np.isfinite(array).all() for array in expected.values()):
        fail("in float32, the sample gives no output, or NaN or infinity")
    found = graph.run(inputs)
    rows = [["output", "mean size", "mean error", "largest error", ""]]
    for name, array in expected.items():
        mean, largest = errors(found[name], array)
        size = np.abs(array, dtype=np.float64).mean()
        note = "" if array.dtype.kind == "f" else "the share of values that differ"
        rows.append([name, f"{size:.3g}", f"{mean:.2e}", f"{largest:.2e}", note])
    print_table(rows)

    before, after = median_seconds([partial(each.run, inputs) for each in (exact, graph)], SECONDS)
    typer.echo()
    print_table(
        [
            ["", "time", "speed-up", "runs on"],
            ["float32", duration(before), "1.00x", exact.description.runs_on],
            ["converted", duration(after), f"{before / after:.2f}x", graph.description.runs_on],
        ]
    )
    print_node_types(graph.description)
