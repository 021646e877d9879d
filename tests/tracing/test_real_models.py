"""Published models and users' files, traced and held to ONNX Runtime."""

import copy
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
FRAMES = 40  # from where the speech has begun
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
    "fastenhancer/fastenhancer_b.onnx": (512, 256, samples, (1, 512), {}),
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


def with_exact_transforms(model):
    """A copy whose DFTs run in float64.

    FastEnhancer raises its spectrum to the power 0.3, which magnifies the rounding in quiet bins.
    ONNX Runtime's float32 DFT alone moves that model's states by 6e-5.
    """
    exact = copy.deepcopy(model)
    for dft in [each for each in exact.graph.node if each.op_type == "DFT"]:
        signal, spectrum = dft.input[0], dft.output[0]
        dft.input[0], dft.output[0] = f"{spectrum}_in", f"{spectrum}_out"
        exact.graph.node.append(node("Cast", signal, dft.input[0], to=onnx.TensorProto.DOUBLE))
        exact.graph.node.append(node("Cast", dft.output[0], spectrum, to=onnx.TensorProto.FLOAT))
    return exact


def test_all_published_files_are_listed(shared):
    folder = shared / "models"
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")} == {*STREAMING}


@pytest.mark.parametrize("name", STREAMING)
def test_speech_with_the_states_carried(shared, name):
    size, hop, features, shape, constants = STREAMING[name]
    audio, _ = optional.module("soundfile").read(SPEECH)
    speech = audio[np.argmax(np.abs(audio) > 0.05) :]
    frames = features(np.lib.stride_tricks.sliding_window_view(speech, size)[::hop][:FRAMES])
    model = onnx.load(shared / "models" / name)
    x, *states = [value for value in inputs_of(model) if value.name not in constants]
    names = [state.name for state in states]
    ours = {state.name: np.zeros(shape_of(state, 1), np.float32) for state in states}
    theirs = dict(ours)
    program = Program(model, {x.name: np.zeros(shape)} | ours, constants)
    session = session_of(with_exact_transforms(model))

    assert len(frames) == FRAMES
    for frame in frames:
        given = {x.name: frame.reshape(shape).astype(np.float32)}
        outputs = program.run(given | ours)
        expected = session.run(None, given | theirs | constants)
        assert_same(outputs, expected)
        ours = dict(zip(names, outputs[1:], strict=True))
        theirs = dict(zip(names, expected[1:], strict=True))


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
