"""Published streaming files, run unchanged as graphs, beside ONNX Runtime on the same files."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import rnncell
from benchmarks import real_models
from benchmarks.contenders import onnx_runtime, ours
from benchmarks.options import Options
from benchmarks.problem import Array
from benchmarks.table import Row, Table
from benchmarks.timing import Contender, check_agreement, race

STREAMS = (1, 2, 4, 8, 16, 32, 64)
MANY = STREAMS[-1]
HISTORY = 8  # frames that each stream has seen before the one that is timed

Feeds = dict[str, Array]


@dataclass(frozen=True, eq=False)
class PublishedGraph:
    name: str
    path: str  # under models/
    shapes: dict[str, list[int]] = field(default_factory=dict)
    constants: dict[str, int] = field(default_factory=dict)
    takes_a_batch: bool = False  # on the first axis of its main tensors, and the second of states

    def __str__(self) -> str:
        return self.name

    @property
    def location(self) -> Path:
        return Path(os.environ[real_models.VARIABLE], "models", self.path)

    def load(self, threads: int) -> rnncell.Graph:
        descriptor = {"shapes": self.shapes, "constants": self.constants}
        return rnncell.Graph(self.location, descriptor, threads)


def _silero(name: str, file: str, shapes: dict[str, list[int]]) -> PublishedGraph:
    return PublishedGraph(name, f"silero_vad/{file}", shapes, {"sr": 16_000}, takes_a_batch=True)


FILES = [
    PublishedGraph("GTCRN", "gtcrn/gtcrn.onnx"),
    PublishedGraph("BSRNN", "fastenhancer/bsrnn_xxt.spec.onnx"),
    PublishedGraph("FSPEN", "fastenhancer/fspen.spec.onnx"),
    PublishedGraph("FastEnhancer", "fastenhancer/fastenhancer_b.onnx"),
    _silero(
        "Silero v4", "silero_vad_v4.onnx", {"input": [1, 512], "h": [2, 1, 64], "c": [2, 1, 64]}
    ),
    _silero("Silero v6", "silero_vad.onnx", {"input": [1, 576], "state": [2, 1, 128]}),
    PublishedGraph("DTLN stage 1", "dtln/model_1.onnx"),
    PublishedGraph("DTLN stage 2", "dtln/model_2.onnx"),
]


def graphs(options: Options) -> Iterator[Table]:
    leads = Table("Graphs on one thread, in µs for a frame of one stream")
    scaling = Table("Graphs by the number of streams in a call, in µs for a frame of one stream")
    for file in options.select(FILES):
        graph = file.load(threads=1)
        feeds = _frames(file, graph)
        leads.rows.append(_lead_row(file, graph, feeds, options))
        scaling.rows.append(_scaling_row(file, graph, feeds, options))
    leads.summarize("lead, alone", "all files")
    leads.summarize(f"lead, of {MANY}", "all files")
    yield leads
    yield scaling


def _frames(file: PublishedGraph, graph: rnncell.Graph) -> Feeds:
    """A frame of noise for each stream, with the states that other such frames have left."""
    rng = np.random.default_rng(0)
    main = graph.signature.main_input
    shape = (MANY, *file.shapes.get(main, graph.inputs[main].shape))
    states: Feeds = {}
    for _ in range(HISTORY):
        outputs = graph.run_many({main: rng.random(shape, np.float32) - 0.5} | states)
        states = {name: outputs[output] for name, output in graph.states.items()}
    return {main: rng.random(shape, np.float32) - 0.5} | states


def _ours(name: str, graph: rnncell.Graph, feeds: Feeds, streams: int) -> Contender:
    """Like all contenders here, it reads as each output with the streams on a new first axis."""
    if streams == 1:
        call = partial(graph.run, {key: array[0] for key, array in feeds.items()})
        return Contender(name, call, lambda outputs: [each[None] for each in outputs.values()])
    call = partial(graph.run_many, {key: array[:streams] for key, array in feeds.items()})
    return Contender(name, call, lambda outputs: list(outputs.values()))


def _peers(file: PublishedGraph, feeds: Feeds, streams: int) -> list[Contender]:
    """Plain calls, and calls through bindings whose outputs are allocated beforehand."""
    session = onnx_runtime.session(file.location, 1)
    names = [output.name for output in session.get_outputs()]
    constants = {name: np.array(value) for name, value in file.constants.items()}
    calls = [{key: array[n] for key, array in feeds.items()} for n in range(streams)]
    if file.takes_a_batch:
        axes = {key: int(index > 0) for index, key in enumerate(feeds)}
        calls = [{key: np.concatenate(feeds[key][:streams], axes[key]) for key in feeds}]
    calls = [each | constants for each in calls]
    bindings = [_binding(session, names, each) for each in calls]

    def read(results: list[list[Array]]) -> list[Array]:
        if file.takes_a_batch:
            outputs = enumerate(results[0])
            return [np.stack(np.split(y, streams, int(index > 0))) for index, y in outputs]
        return [np.stack(each) for each in zip(*results, strict=True)]

    return [
        Contender(onnx_runtime.NAME, lambda: [session.run(names, each) for each in calls], read),
        Contender(
            onnx_runtime.NAME,
            lambda: [session.run_with_iobinding(each) for each in bindings],
            lambda _: read([each.copy_outputs_to_cpu() for each in bindings]),
        ),
    ]


def _binding(
    session: onnxruntime.InferenceSession, names: list[str], feeds: Feeds
) -> onnxruntime.IOBinding:
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name, like in zip(names, session.run(names, feeds), strict=True):
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type)
        binding.bind_ortvalue_output(name, value)
    return binding


def _lead_row(file: PublishedGraph, graph: rnncell.Graph, feeds: Feeds, options: Options) -> Row:
    row: Row = {"file": str(file), "runs on": graph.description.runs_on}
    for streams, label in ((1, "alone"), (MANY, f"of {MANY}")):
        contenders = [_ours(ours.NAME, graph, feeds, streams), *_peers(file, feeds, streams)]
        check_agreement(contenders)
        seconds = race(f"{file}, {label}", contenders, options.seconds)
        row |= {f"{name}, {label}": each * 1e6 / streams for name, each in seconds.items()}
        row[f"lead, {label}"] = seconds[onnx_runtime.NAME] / seconds[ours.NAME]
    return row


def _scaling_row(file: PublishedGraph, graph: rnncell.Graph, feeds: Feeds, options: Options) -> Row:
    contenders = [_ours(str(streams), graph, feeds, streams) for streams in STREAMS]
    more_threads = [count for count in options.threads if count > 1]
    for count in more_threads:
        contenders.append(_ours(f"{count} threads", file.load(count), feeds, MANY))
    seconds = race(file, contenders, options.seconds)

    row: Row = {"file": str(file)}
    row |= {str(streams): seconds[str(streams)] * 1e6 / streams for streams in STREAMS}
    for count in more_threads:
        row[f"gain of {count} threads at {MANY}"] = seconds[str(MANY)] / seconds[f"{count} threads"]
    began = time.perf_counter()
    file.load(threads=1).run_many(feeds)
    return row | {"ready, s": time.perf_counter() - began}
