"""Published models, streamed over a recording, against ONNX Runtime with its states carried."""

import wave
from pathlib import Path

import numpy as np
import pytest

import rnncell
from tests import optional
from tests.graphs.models import oracle, random
from tests.graphs.test_real_files import SPECTRA, STREAMING, carried, frames
from tests.streaming.checks import assert_bits_do_not_depend_on_cuts, assert_close, assert_same_bits

pytestmark = pytest.mark.slow


def speech():
    with wave.open(str(Path(__file__).parents[2] / "examples" / "speech.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


@pytest.mark.parametrize("file", STREAMING)
def test_a_graph_with_states(shared, file):
    descriptor, framed = STREAMING[file]
    path = shared / "models" / file
    graph = rnncell.Graph(path, descriptor, threads=2)
    assert graph.description.stream.runs_on == "slot program"
    inputs = framed(speech())[:300].astype(np.float32)
    x = inputs.reshape(len(inputs), -1)
    out = graph.stream().step(x)

    constants = {name: np.array(value) for name, value in graph.descriptor.constants.items()}
    main = graph.signature.main_output
    calls = [{graph.signature.main_input: frame} | constants for frame in inputs]
    assert_same_bits(out, carried(graph, graph.run, calls)[main].reshape(out.shape))
    if file not in SPECTRA:  # whose `run` is held to ONNX Runtime in two parts
        assert_close(out, carried(graph, oracle(path), calls)[main].reshape(out.shape))
    assert_bits_do_not_depend_on_cuts(graph, x[100:140])


@pytest.mark.parametrize("file", ["silero_vad.onnx", "silero_vad_v4.onnx"])
def test_sileros_samples_are_not_taken_for_time(shared, file):
    graph = rnncell.Graph(shared / "models/silero_vad" / file, {"constants": {"sr": 16000}})
    with pytest.raises(rnncell.UnsupportedError, match=r"'input' has open sizes.*`shapes`"):
        graph.stream()


def test_a_graph_with_states_whose_first_axis_is_time(shared):
    path = shared / "models/silero_vad/silero_vad_16k_sequence.onnx"
    x = frames(speech(), 576, 512).astype(np.float32)
    zeros = np.zeros((1, 1, 128), np.float32)
    expected = oracle(path)({"input": x, "h": zeros, "c": zeros})
    stream = rnncell.Graph(path).stream()
    assert_close(stream.step(x)[:, 0], expected["speech_probs"])
    assert_close(stream.states["c"], expected["cn"])


def test_rnnoise_gets_its_states_from_us(shared):
    optional.module("h5py")
    graph = rnncell.load(shared / "models/rnnoise/weights.hdf5")
    assert not graph.states
    x = random(100, 42)
    outputs = assert_bits_do_not_depend_on_cuts(graph, x)
    for name, expected in graph.forward(x[None]).outputs.items():
        assert_close(outputs[name], expected[0])
    assert [state.shape[-1] for state in graph.stream().states.values()] == [24, 48, 96]
