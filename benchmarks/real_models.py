"""The makers' files of four real models, with real inputs, in the folder RNNSERVE_SHARED/models."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

import rnncell
from benchmarks.problem import TORCH_TENSORS, Array, Problem
from benchmarks.shapes import Shape

VARIABLE = "RNNSERVE_SHARED"
EXAMPLES = Path(__file__).parents[1] / "examples"


class RealModel(NamedTuple):
    name: str
    folder_name: str
    file: str
    descriptor: str | None = None  # in examples/

    def __str__(self) -> str:
        return self.name

    @property
    def folder(self) -> Path:
        return Path(os.environ[VARIABLE], "models", self.folder_name)

    def case(self) -> dict[str, Array]:
        return load_file(self.folder / "case.safetensors")

    def load(self, dtype: str = "float32", threads: int | None = None) -> rnncell.Cell:
        descriptor = self.descriptor and EXAMPLES / self.descriptor
        path = self.folder / self.file
        return rnncell.load(path, descriptor=descriptor, dtype=dtype, threads=threads)

    def recurrent_part(self) -> Problem:
        """The recurrent stack alone, on what the layers before it make of the real input."""
        cell, case = self.load(), self.case()
        stack, (steps, batch, width) = cell.descriptor, case["x"].shape
        shape = Shape(stack.kind, width, stack.hidden_size, steps, batch, stack.num_layers)
        weights = {
            name + "_l0" if name in TORCH_TENSORS else name: array  # an LSTMCell has no layers
            for name, array in cell.weights(naming="torch").items()
            if name.startswith(TORCH_TENSORS)
        }
        zero = np.zeros_like(case["h_n"])
        states = (zero, zero) if stack.kind == "lstm" else (zero,)
        return Problem(shape, weights, case["x"], states, case.get("lengths"))


SILERO = RealModel("Silero VAD", "silero_vad", "silero_vad_16k.safetensors", "silero_vad.json")
DTLN = RealModel("DTLN stage 1", "dtln", "model_1.onnx")
NOAA = RealModel("NOAA streamflow", "noaa_streamflow", "model_epoch009.pt", "noaa_streamflow.json")
G2P_ENCODER = RealModel("g2p_en", "g2p_en", "checkpoint20.npz", "g2p_encoder.json")
G2P_DECODER = G2P_ENCODER._replace(descriptor="g2p_decoder.json")


def silero_frames() -> Array:
    """(T, 576): 512 new samples after 64 of context."""
    samples = np.pad(SILERO.case()["pcm"] / np.float32(32768), (64, 0))
    return np.lib.stride_tricks.sliding_window_view(samples, 576)[::512].copy()
