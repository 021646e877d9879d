"""Each library, set up to solve a `Problem`. Forward's outputs are y, h_n and, for an LSTM, c_n."""

from benchmarks.contenders import onnx_runtime, openvino, pytorch
from benchmarks.problem import Problem
from benchmarks.timing import Contender

PEERS = (pytorch.NAME, onnx_runtime.NAME, openvino.NAME)


def float32_peers(problem: Problem, threads: int) -> list[Contender]:
    return [
        contender
        for peer in (pytorch, onnx_runtime, openvino)
        for contender in peer.forward(problem, threads)
    ]
