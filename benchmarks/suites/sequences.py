"""Whole-sequence graphs that are no chains, beside ONNX Runtime on the same file.

Each is modelled on a published kind of network, has random weights, and is exported by PyTorch.
"""

import json
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import rnncell
from benchmarks.contenders import onnx_runtime, ours
from benchmarks.contenders.settings import thread_counts
from benchmarks.options import Options, on_threads
from benchmarks.problem import Array
from benchmarks.suites.forward import lead
from benchmarks.table import Row, Table, microseconds
from benchmarks.timing import Contender, check_agreement, race

SHARE = "% in float32 recurrent nodes"


class Outputs(nn.Module):
    """A batch-first recurrent module, without its final state."""

    def __init__(self, kind: type[nn.RNNBase], inputs: int, hidden: int, **options: object) -> None:
        super().__init__()
        self.recurrent = kind(inputs, hidden, batch_first=True, **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.recurrent(x)[0]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TimeBeforeChannels(nn.Module):
    """From a convolution's (N, C, ..., T) to (N, T, features)."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1, -2).transpose(1, 2)


def forecaster(width: int) -> nn.Module:
    blocks = [Residual(Outputs(nn.LSTM, width, width), nn.LayerNorm(width)) for _ in range(2)]
    return nn.Sequential(nn.Linear(8, width), *blocks, nn.GELU(), nn.Linear(width, 1))


def segmenter() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv1d(1, 60, 251, stride=30), nn.MaxPool1d(3), nn.LeakyReLU()),
        *(nn.Conv1d(60, 60, 5), nn.MaxPool1d(3), nn.LeakyReLU()),
        TimeBeforeChannels(),
        Outputs(nn.LSTM, 60, 128, num_layers=4, bidirectional=True),
        nn.Linear(256, 7),
    )


def denoiser() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(2, 16, 3, stride=(4, 1), padding=1), nn.ReLU(), TimeBeforeChannels()),
        nn.Linear(16 * 24, 256),
        Residual(Outputs(nn.GRU, 256, 256, num_layers=2)),
        *(nn.Linear(256, 96), nn.Sigmoid()),
    )


def text_reader() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d((2, 1))]
    reader = Outputs(nn.LSTM, 256, 48, num_layers=2, bidirectional=True)
    return nn.Sequential(*layers, TimeBeforeChannels(), reader, nn.Linear(96, 100))


def tagger() -> nn.Module:
    block = Residual(Outputs(nn.LSTM, 256, 128, bidirectional=True), nn.LayerNorm(256))
    return nn.Sequential(nn.Linear(32, 256), block, nn.Linear(256, 20))


class SequenceCase(NamedTuple):
    name: str
    module: Callable[[], nn.Module]
    shape: tuple[int, ...]
    time_axis: int
    is_quantized: bool = False

    def __str__(self) -> str:
        return self.name


CASES = [
    SequenceCase("forecaster, 2 LSTMs of 32", partial(forecaster, 32), (1, 12, 8), 1),
    SequenceCase("forecaster, 2 LSTMs of 32", partial(forecaster, 32), (1, 168, 8), 1),
    SequenceCase("forecaster, 2 LSTMs of 32", partial(forecaster, 32), (32, 168, 8), 1),
    SequenceCase("forecaster, 2 LSTMs of 128", partial(forecaster, 128), (1, 168, 8), 1),
    SequenceCase("forecaster, 2 LSTMs of 128", partial(forecaster, 128), (32, 168, 8), 1),
    SequenceCase("speaker segmenter, 4 BiLSTMs", segmenter, (1, 1, 160_000), 2),
    SequenceCase("denoiser, 2 GRUs", denoiser, (1, 2, 96, 300), 3),
    SequenceCase("text reader, mostly convolutions", text_reader, (1, 3, 32, 160), 3),
    SequenceCase("tagger, BiLSTM", tagger, (1, 24, 32), 1),
    SequenceCase("tagger, BiLSTM", tagger, (16, 24, 32), 1),
    SequenceCase("tagger, quantised", tagger, (1, 100, 32), 1, is_quantized=True),
]


def sequences(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(options.seed)
        files = {
            case: export(case, Path(folder, f"{index}.onnx"))
            for index, case in enumerate(options.select(CASES))
        }
        for threads in options.threads:
            rows = [_row(case, path, threads, options) for case, path in files.items()]
            table = Table(on_threads("Whole-sequence graphs", threads), rows)
            table.summarize("lead", "all")
            table.summarize("lead", "over half recurrent", lambda row: row[SHARE] > 50)
            yield table


def export(case: SequenceCase, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):  # that this exporter is the older one
        torch.onnx.export(
            case.module().eval(),
            (torch.zeros(case.shape),),
            path,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch", case.time_axis: "time"}},
            dynamo=False,
        )
    if case.is_quantized:
        quantize_dynamic(path, path)
    return path


def _row(case: SequenceCase, path: Path, threads: int, options: Options) -> Row:
    inputs = {"x": torch.randn(case.shape).numpy()}
    graph = rnncell.Graph(path, threads=threads)
    contenders = [Contender(ours.NAME, partial(graph.run, inputs), lambda r: list(r.values()))]
    for count in thread_counts(threads):
        session = onnx_runtime.session(path, count)
        contenders.append(Contender(onnx_runtime.NAME, partial(session.run, None, inputs)))
    check_agreement(contenders)
    seconds = race(case, contenders, options.seconds)
    return {
        "model": str(case),
        "input": " x ".join(map(str, case.shape)),
        SHARE: _recurrent_share(path, inputs),
        **microseconds(seconds),
        "lead": lead(seconds),
    }


def _recurrent_share(path: Path, inputs: dict[str, Array]) -> int:
    """Of ONNX Runtime's time on one thread, by its own profiler."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.enable_profiling = True
    settings.profile_file_prefix = str(path)
    session = onnxruntime.InferenceSession(path, settings)
    for _ in range(10):
        session.run(None, inputs)
    times: Counter[str] = Counter()
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["cat"] == "Node":
            times[event["args"]["op_name"]] += event["dur"]
    return round(100 * (times["LSTM"] + times["GRU"]) / times.total())
