"""OpenVINO's CPU plugin, set for latency and held to one number type."""

import functools
from typing import Any

import openvino

from benchmarks.contenders import onnx_graph
from benchmarks.contenders.settings import labelled, thread_counts
from benchmarks.problem import Array, Problem
from benchmarks.timing import Contender

NAME = "OpenVINO"
PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}

_core = functools.cache(openvino.Core)


def forward(problem: Problem, threads: int, dtype: str = "float32") -> list[Contender]:
    """Its fastest route: inputs stay in the request's tensors, and outputs are views of them."""
    model = _core().read_model(onnx_graph.model(problem).SerializeToString())

    def read(outputs: Any) -> list[Array]:
        return onnx_graph.common_layout(problem, outputs.to_tuple())

    contenders = []
    pinned_too = [(threads, True)] if threads > 1 else []
    for count, pinned in [(count, False) for count in thread_counts(threads)] + pinned_too:
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": PRECISIONS[dtype],
            "INFERENCE_NUM_THREADS": count,
            "ENABLE_CPU_PINNING": pinned,
        }
        request = _core().compile_model(model, "CPU", options).create_infer_request()
        request.infer(onnx_graph.feeds(problem))
        call = functools.partial(request.infer, share_outputs=True)
        contenders.append(Contender(labelled(NAME, dtype), call, read, dtype))
    return contenders
