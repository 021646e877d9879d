"""How long a graph takes, alone and in many runs."""

import json
import math
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
import typer

import rnncell
from rnnserve.cli.common import fail
from rnnserve.cli.measuring.timing import median_seconds
from rnnserve.cli.text import audio_text, duration, print_table, printable, shape_text
from rnnserve.wire.tensors import Array

Shapes = dict[str, tuple[int, ...]]


def bench(graph: rnncell.Graph, counts: Sequence[int], seconds: float, max_bytes: int) -> None:
    shapes = _shapes(graph)
    values = sum(map(math.prod, shapes.values())) + graph.cost(shapes).values
    if 4 * values * max(counts) > max_bytes:
        fail(f"{max(counts)} runs take more than {max_bytes >> 30} GiB of memory")
    inputs = {name: _drawn(graph.inputs[name].dtype, shape) for name, shape in shapes.items()}
    try:
        graph.run(inputs)
    except rnncell.TensorError as error:
        example = json.dumps({"shapes": shapes})
        fail(f"{error}. Give a --descriptor with `constants`, or other sizes than {example:.400}")

    rows = [["runs", "per call", "per run", "runs/s"]]
    for count in counts:
        many = {name: np.stack([array] * count) for name, array in inputs.items()}
        call = partial(graph.run, inputs) if count == 1 else partial(graph.run_many, many)
        (time,) = median_seconds([call], seconds)
        rows.append([str(count), duration(time), duration(time / count), f"{count / time:,.0f}"])
    sizes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())
    runs_on = graph.description.runs_on
    typer.echo(printable(f"graph ({runs_on}); {sizes}; threads: {graph.threads}") + "\n")
    print_table(rows)


def bench_audio(
    graph: rnncell.Graph,
    audio: rnncell.Audio,
    hop_counts: Sequence[int],
    stream_counts: Sequence[int],
    seconds: float,
    max_bytes: int,
) -> None:
    signature = graph.stream_signature
    rows = [["hops", "streams", "per call", "per hop", "times real time"]]
    for hops, streams in product(hop_counts, stream_counts):
        if signature.cost(hops * audio.hop, streams).nbytes > max_bytes:
            fail(f"{hops} hops of {streams} streams take more than {max_bytes >> 30} GiB of memory")
        x = _drawn("float32", (hops * audio.hop, streams, 1)) / 10
        states = np.zeros((streams, signature.state_size), np.float32)
        (time,) = median_seconds([partial(graph.step, {"x": x}, states)], seconds)
        per_hop = time / (hops * streams)
        speed = audio.hop / audio.rate / per_hop
        rows.append([str(hops), str(streams), duration(time), duration(per_hop), f"{speed:,.0f}"])
    typer.echo(
        f"graph ({graph.description.runs_on}); {audio_text(audio)}; threads: {graph.threads}"
    )
    typer.echo()
    print_table(rows)


def _shapes(graph: rnncell.Graph) -> Shapes:
    """Of the inputs that a call needs: the descriptor's, or the file's with each open size 1."""
    shapes = {
        name: tuple(size if isinstance(size, int) else 1 for size in spec.shape)
        for name, spec in graph.inputs.items()
        if not spec.is_optional
    }
    return shapes | graph.descriptor.shapes


def _drawn(dtype: str, shape: tuple[int, ...]) -> Array:
    """Integers and booleans are 1, which serves as an id, a length and a mask alike."""
    if np.dtype(dtype).kind != "f":
        return np.ones(shape, dtype)
    return np.asarray(np.random.default_rng(0).standard_normal(shape), dtype)
