"""rnnserve bench"""

from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnnserve.cli.common import (
    DescriptorFile,
    DType,
    GraphFlag,
    JoinFlag,
    ModelFiles,
    Prefix,
    fail,
    failing_on,
)
from rnnserve.cli.measuring.timing import median_seconds
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import duration, print_table, summary

if TYPE_CHECKING:
    import rnncell

MAX_BYTES = 2**32  # of a call's inputs and outputs

Sizes = list[int] | None


def bench(
    files: ModelFiles,
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    graph: GraphFlag = False,
    join: JoinFlag = False,
    steps: Annotated[Sizes, typer.Option(min=1, help="Repeatable; 1 and 100 by default.")] = None,
    batch: Annotated[Sizes, typer.Option(min=1, help="Repeatable; 1 and 64 by default.")] = None,
    threads: Annotated[int | None, typer.Option(help="All available CPUs by default.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="For each shape.")] = 0.5,
) -> None:
    """Time a model's forward on this machine, on random input.

    For a graph, --batch counts independent runs, and the descriptor gives the open sizes.
    For an audio model, it counts streams, and --steps the hops that each takes in a call.
    """
    import rnncell
    from rnnserve.cli.measuring import graphs

    with failing_on(rnncell.Error):
        model = NamedModel(files, join, descriptor, prefix, dtype, graph).load(threads=threads)
        if isinstance(model, rnncell.Cell):
            _bench_cell(model, steps, batch, seconds)
        elif model.descriptor.audio:
            audio = model.descriptor.audio
            graphs.bench_audio(model, audio, steps or [1], batch or [1, 64], seconds, MAX_BYTES)
        elif steps:
            fail("--steps is for cells: give a graph's sizes as `shapes` in its --descriptor")
        else:
            graphs.bench(model, batch or [1, 64], seconds, MAX_BYTES)


def _bench_cell(cell: rnncell.Cell, steps: Sizes, batch: Sizes, seconds: float) -> None:
    chosen = cell.descriptor
    steps = steps or sorted({1, min(100, chosen.max_steps or 100)})
    batch = batch or sorted({1, min(64, chosen.max_batch or 64)})
    rows = [["steps", "batch", "per call", "per frame", "frames/s", "GFLOP/s"]]
    rows += [_timed_row(cell, *shape, seconds) for shape in product(steps, batch)]
    typer.echo(f"{summary(dict(chosen))}; {chosen.dtype}; threads: {cell.threads}\n")
    print_table(rows)


def _timed_row(cell: rnncell.Cell, steps: int, batch: int, seconds: float) -> list[str]:
    forward = partial(cell.forward, **_inputs(cell, steps, batch))
    (time,) = median_seconds([forward], seconds)
    frames = steps * batch
    operations = 2 * cell.work(steps, batch)
    return [
        str(steps),
        str(batch),
        duration(time),
        duration(time / frames),
        f"{frames / time:,.0f}",
        f"{operations / time / 1e9:,.1f}",
    ]


def _inputs(cell: rnncell.Cell, steps: int, batch: int) -> dict[str, Any]:
    import numpy as np

    rng = np.random.default_rng(0)
    layouts = cell.layouts(steps, batch)
    if layouts["x"].nbytes + layouts["y"].nbytes > MAX_BYTES:
        fail(f"{steps} steps of {batch} rows take more than {MAX_BYTES >> 30} GiB of memory")
    if cell.descriptor.takes_ids:
        ids = cell.descriptor.vocabulary_size
        inputs: dict[str, Any] = {"x": rng.integers(ids, size=layouts["x"].shape)}
    else:
        inputs = {"x": rng.standard_normal(layouts["x"].shape, np.float32)}
    if cell.descriptor.attention:
        inputs["attention"] = rng.random(layouts["attention"].shape, np.float32)
    if cell.descriptor.needs_lengths:
        inputs["lengths"] = np.full(batch, steps)
    return inputs
