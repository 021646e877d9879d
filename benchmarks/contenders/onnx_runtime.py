"""ONNX Runtime's CPU provider, with all graph optimisations and spinning threads."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
from onnxruntime.quantization import quantize_dynamic

from benchmarks.contenders import onnx_graph
from benchmarks.contenders.settings import labelled, thread_counts
from benchmarks.problem import Problem
from benchmarks.timing import Contender

NAME = "ONNX Runtime"


def session(model: bytes | Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def forward(
    problem: Problem, threads: int, dtype: str = "float32", per_channel: bool = False
) -> list[Contender]:
    """int8 is its dynamic quantisation, which exists for the LSTM alone."""
    if dtype == "int8":
        model = _quantized(problem, per_channel)
    else:
        model = onnx_graph.model(problem).SerializeToString()
    feeds, read = onnx_graph.feeds(problem), partial(onnx_graph.common_layout, problem)
    contenders = []
    for count in thread_counts(threads):
        runner = session(model, count)
        call = partial(runner.run, [output.name for output in runner.get_outputs()], feeds)
        contenders.append(Contender(labelled(NAME, dtype), call, read, dtype))
    return contenders


def bound(problem: Problem, threads: int) -> list[Contender]:
    """Forward through an I/O binding."""
    model, feeds = onnx_graph.model(problem).SerializeToString(), onnx_graph.feeds(problem)

    def contender(runner: onnxruntime.InferenceSession) -> Contender:
        binding, outputs = runner.io_binding(), runner.run(None, feeds)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for output, array in zip(runner.get_outputs(), outputs, strict=True):
            array.fill(0)
            binding.bind_output(output.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        call = partial(runner.run_with_iobinding, binding)
        return Contender(
            f"{NAME} bound", call, lambda _: onnx_graph.common_layout(problem, outputs)
        )

    return [contender(session(model, count)) for count in thread_counts(threads)]


def _quantized(problem: Problem, per_channel: bool) -> bytes:
    logging.getLogger().setLevel(logging.ERROR)  # it advises pre-processing, on the root logger
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(onnx_graph.model(problem), path, per_channel=per_channel)
        return path.read_bytes()
