"""Published models and users' files, traced and held to ONNX Runtime."""

import copy
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import pytest

from rnncell.graphs.tracing import NotTraceable
from tests import optional
from tests.tracing.checks import (
    FLOAT16_TOLERANCE,
    TOLERANCE,
    Program,
    assert_same,
    node,
    session_of,
)

SPEECH = Path(__file__).parents[2] / "examples" / "speech.wav"
FASTENHANCER = "fastenhancer/fastenhancer_b.onnx"
RATE = {"sr": np.array(16000)}


def samples(frames):
    return frames


def magnitudes(frames):
    return np.abs(np.fft.rfft(frames))


def spectra(frames):
    spectrum = np.fft.rfft(frames * np.sqrt(np.hanning(frames.shape[1] + 1)[:-1]))
    return np.stack([spectrum.real, spectrum.imag], -1)


# The size of a frame, the hop, what the model takes of it and in which shape, and its constants.
STREAMING = {
    "dtln/model_1.onnx": (512, 128, magnitudes, (1, 1, 257), {}),
    "dtln/model_2.onnx": (512, 128, samples, (1, 1, 512), {}),
    "fastenhancer/bsrnn_xxt.spec.onnx": (512, 256, spectra, (1, 257, 1, 2), {}),
    FASTENHANCER: (512, 256, samples, (1, 512), {}),
    "fastenhancer/fspen.spec.onnx": (512, 256, spectra, (1, 257, 1, 2), {}),
    "gtcrn/gtcrn.onnx": (512, 256, spectra, (1, 257, 1, 2), {}),
    "gtcrn/gtcrn_simple.onnx": (512, 256, spectra, (1, 257, 1, 2), {}),
    "silero_vad/silero_vad.onnx": (576, 512, samples, (1, 576), RATE),
    "silero_vad/silero_vad_16k_sequence.onnx": (576, 512, samples, (1, 576), {}),
    "silero_vad/silero_vad_v4.onnx": (512, 512, samples, (1, 512), RATE),
}


def inputs_of(model):
    stored = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in stored]


def shape_of(value, open_size):
    return [dim.dim_value or open_size for dim in value.type.tensor_type.shape.dim]


def with_float64_transforms(model):
    exact = copy.deepcopy(model)
    for dft in [each for each in exact.graph.node if each.op_type == "DFT"]:
        signal, spectrum = dft.input[0], dft.output[0]
        dft.input[0], dft.output[0] = f"{spectrum}_in", f"{spectrum}_out"
        exact.graph.node.append(node("Cast", signal, dft.input[0], to=onnx.TensorProto.DOUBLE))
        exact.graph.node.append(node("Cast", dft.output[0], spectrum, to=onnx.TensorProto.FLOAT))
    return exact


def over_speech(model, name, *, is_traced):
    """Each frame's outputs, over the whole recording with the states carried."""
    size, hop, features, shape, constants = STREAMING[name]
    audio, _ = optional.module("soundfile").read(SPEECH)
    frames = features(np.lib.stride_tricks.sliding_window_view(audio, size)[::hop])
    x, *others = [value for value in inputs_of(model) if value.name not in constants]
    states = {value.name: np.zeros(shape_of(value, 1), np.float32) for value in others}
    if is_traced:
        run = Program(model, {x.name: np.zeros(shape)} | states, constants).run
    else:
        session = session_of(model)

        def run(feed):
            return session.run(None, feed | constants)

    results = []
    for frame in frames:
        results.append(run({x.name: frame.reshape(shape).astype(np.float32)} | states))
        states = dict(zip(states, results[-1][1:], strict=True))
    assert len(results) > 50
    return results


def test_all_published_files_are_listed(shared):
    folder = shared / "models"
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")} == {*STREAMING}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in STREAMING if name != FASTENHANCER])
def test_speech_with_the_states_carried(shared, name):
    model = onnx.load(shared / "models" / name)
    ours = over_speech(model, name, is_traced=True)
    for outputs, expected in zip(ours, over_speech(model, name, is_traced=False), strict=True):
        # The bound is by the largest of all a frame's outputs. By each one's own largest element,
        # ONNX Runtime misses it on GTCRN against itself, with its optimisations on and off.
        assert [each.shape for each in outputs] == [each.shape for each in expected]
        assert_same([np.concatenate(outputs, None)], [np.concatenate(expected, None)])


@pytest.mark.slow
def test_speech_through_a_model_that_magnifies_rounding(shared):
    """FastEnhancer raises its spectrum to the power 0.3, and so the DFT's error in quiet bins.

    ONNX Runtime's own float32 DFT moves the states by more than our tolerance. So the audio is held
    to that tolerance, and the states to being no further from an exact DFT's than ONNX Runtime's.
    """
    model = onnx.load(shared / "models" / FASTENHANCER)
    ours = over_speech(model, FASTENHANCER, is_traced=True)
    theirs = over_speech(model, FASTENHANCER, is_traced=False)
    exact = over_speech(with_float64_transforms(model), FASTENHANCER, is_traced=False)
    for outputs, expected in zip(ours, theirs, strict=True):
        assert_same(outputs[:1], expected[:1])

    def error(results):
        pairs = zip(chain(*results), chain(*exact), strict=True)
        return max(np.abs(got - right).max() for got, right in pairs)

    assert error(ours) <= error(theirs)


def test_exports_of_recurrent_modules(shared):
    rng = np.random.default_rng(0)
    paths = sorted((shared / "onnx-exports").glob("*.onnx"))
    assert paths
    for path in paths:
        model = onnx.load(path)
        feed = {}
        for value in inputs_of(model):
            shape = shape_of(value, 3)
            is_float = value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            feed[value.name] = rng.random(shape, "f4") if is_float else rng.integers(1, 4, shape)
        assert_same(Program(model, feed).run(feed), session_of(model).run(None, feed))


def test_files_that_users_bring(shared):
    refused = {}
    for path in sorted((shared / "user-files").glob("*/model.onnx")):
        model = onnx.load(path)
        with np.load(path.with_name("case.npz")) as case:
            arrays = [case[key] for key in case if key.startswith("in_") and key != "in_stream"]
        feed = dict(zip((value.name for value in inputs_of(model)), arrays, strict=True))
        try:
            outputs = Program(model, feed).run(feed)
        except NotTraceable as refusal:
            refused[path.parent.name] = str(refusal)
            continue
        tolerance = FLOAT16_TOLERANCE if "fp16" in path.parent.name else TOLERANCE
        assert_same(outputs, session_of(model).run(None, feed), tolerance)

    assert refused.keys() == {"onnx-ort-all-legacy", "onnx-quantize-dynamic-legacy"}
    assert all("(com.microsoft." in cause for cause in refused.values())
