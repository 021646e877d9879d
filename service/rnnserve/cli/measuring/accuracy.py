"""What a narrow number type costs and gains on a user's own input."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import typer

from rnncell import Cell, Descriptor, Weights
from rnnserve.cli.common import fail
from rnnserve.cli.measuring.products import in_float32, products
from rnnserve.cli.measuring.timing import median_seconds
from rnnserve.cli.text import duration, print_table, printable
from rnnserve.wire.tensors import Array

SECONDS = 0.2  # of timing, for each variant


class Measurement(NamedTuple):
    mean_error: float  # with argmax, the share of ids that differ
    largest_error: float
    seconds: float


def report(descriptor: Descriptor, arrays: Mapping[str, object], inputs: dict[str, Any]) -> None:
    """Compare with float32: the cell as it is, and with each product in turn kept in float32."""
    narrow = {name: p for name, p in products(descriptor).items() if p.dtype != "float32"}
    if not narrow:
        fail("this cell is float32 throughout, so there is nothing to check: pass --dtype")
    kept = [list(narrow), [], *([name] for name in narrow)]
    weights = dict(Weights(descriptor, arrays).plain)
    plain = descriptor.replace(weight_format="ck")  # the packed one depends on the type
    variants = [in_float32(plain, names) for names in kept]
    expected, (exact, converted, *others) = _measure(variants, weights, inputs)

    def row(name: str, title: str, outcome: Measurement) -> list[str]:
        sizes = [f"{outcome.mean_error:.2e}", f"{outcome.largest_error:.2e}"]
        speed = [duration(outcome.seconds), f"{exact.seconds / outcome.seconds:.2f}x"]
        return [name, *sizes, *speed, title]

    x = inputs["x"]
    steps, batch, *_ = Cell(descriptor).cost({"x": getattr(x, "values", x).shape})
    typer.echo(f"The sample is {descriptor.activation_format}, with T = {steps} and N = {batch}.")
    if descriptor.gives_ids:
        typer.echo(f"The error is the share of {expected.size:,} ids that differ from float32's.\n")
    else:
        size = np.abs(expected).mean()
        typer.echo(f"The error is of {expected.size:,} outputs, whose mean size is {size:.3g}.\n")
    outcomes = dict(zip(narrow, others, strict=True))
    print_table(
        [
            ["", "mean error", "largest error", "time", "speed-up", ""],
            row("float32", "", exact),
            row("converted", "", converted),
            *(row(f"--keep {name}", narrow[name].title, o) for name, o in outcomes.items()),
        ]
    )
    name = min(outcomes, key=lambda name: outcomes[name].mean_error)
    if outcomes[name].mean_error >= converted.mean_error:
        typer.echo("\nKeeping any one product in float32 does not lower the error.")
        return
    typer.echo(f"\nThe most accuracy is lost in {printable(narrow[name].title)}.")
    typer.echo(
        f"To keep it in float32, pass --keep {name} (in a descriptor: {narrow[name].setting})."
    )


def _measure(
    descriptors: list[Descriptor], weights: Mapping[str, Array], inputs: dict[str, Any]
) -> tuple[Array, list[Measurement]]:
    """The first one's real outputs, and how each compares with them."""
    forwards = []
    outputs = []
    for descriptor in descriptors:
        cell = Cell(descriptor)
        cell.set_weights(weights)
        forwards.append(partial(cell.forward, **inputs))
        outputs.append(_real_outputs(cell, inputs))
        if not outputs[0].size or not np.isfinite(outputs[0]).all():
            fail("in float32, the sample gives no output, or NaN or infinity")
    outcomes = []
    for output, seconds in zip(outputs, median_seconds(forwards, SECONDS), strict=True):
        outcomes.append(Measurement(*errors(output, outputs[0]), seconds))
    return outputs[0], outcomes


def errors(found: Array, expected: Array) -> tuple[float, float]:
    """The mean error and the largest. An id that differs counts as 1, and NaN as infinite."""
    is_real = expected.dtype.kind == "f"
    error = np.abs(found.astype(np.float64) - expected) if is_real else found != expected
    error = np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    return float(error.mean()), float(error.max())


def _real_outputs(cell: Cell, inputs: dict[str, Any]) -> Array:
    """Without the padding of ragged rows, whose zeros would thin the error out."""
    result = cell.forward(**inputs)
    if "lengths" not in inputs or cell.descriptor.pools:
        return result.out
    lengths = inputs["lengths"]
    name = "out" if cell.descriptor.output_layers else "y"
    steps = result.out.shape[cell.layout(name, 0, 0).axes.index("T")]
    out = cell.layout(name, steps, len(lengths)).unpack(result.out)
    real: Array = out[np.arange(steps)[:, None] < lengths]
    return real
