"""Joined models, against ONNX Runtime on one after the other."""

import numpy as np
import onnx
import pytest

import rnncell
from tests.audio.models import noise, parsed, smoother
from tests.audio.pipelines import Stepper, hann, overlap_added, pairs


@pytest.fixture
def saved(tmp_path):
    def save(*models):
        files = [tmp_path / f"{index}.onnx" for index in range(len(models))]
        for model, file in zip(models, files, strict=True):
            onnx.save(model, file)
        return files

    return save


def test_models_with_equal_names_and_other_opsets_keep_their_own_states(saved, tmp_path):
    files = saved(smoother(6, opset=11), smoother(6, 4, opset=18), smoother(4, 2))
    graph = rnncell.join([files[0], rnncell.Graph(files[1]), str(files[2])])
    assert graph.states == {
        f"{prefix}level": f"{prefix}next_level" for prefix in ("", "stage2/", "stage3/")
    }
    first, second, third = map(Stepper, files)
    x = noise(30).reshape(5, 6)
    expected = [third(second(first(frame))) for frame in x]
    graph.save(tmp_path / "joined")
    np.testing.assert_allclose(rnncell.load(tmp_path / "joined").stream().step(x), expected, 1e-5)


def test_open_sizes_and_constants_pass_through(saved):
    gain = "gain (float[n, 2] x, float g) => (float[n, 2] y) { y = Mul(x, g) }"
    files = saved(parsed(gain), parsed(gain))
    own = rnncell.Graph(files[1], {"constants": {"g": 3}})
    graph = rnncell.join([files[0], own], {"constants": {"g": 2}})
    assert graph.forward(np.ones((3, 2))).out.tolist() == [[6, 6]] * 3


def test_equally_large_shapes_are_reshaped(saved):
    square = parsed("square (float[2, 2] a) => (float[2, 2] b) { b = Transpose(a) }")
    graph = rnncell.join(saved(smoother(4), square))
    x = noise(4)
    np.testing.assert_allclose(graph.forward(x[None]).out, np.tanh(x).reshape(2, 2).T, 1e-5)


def test_audio_is_transformed_between_models(saved):
    files = saved(smoother(9), smoother(18, 9))
    audio = {"rate": 8000, "frame": 16, "hop": 4, "window": "hann", "input": "magnitude"}
    audio |= {"between": [{"output": "mask", "input": "spectrum"}], "output": "mask"}
    first, second = map(Stepper, files)

    def change(samples):
        spectrum = np.fft.rfft(samples)
        spectrum = spectrum * first(np.abs(spectrum))
        return np.fft.irfft(spectrum * second(pairs(spectrum)))

    x = noise(70)
    out = rnncell.join(files, {"audio": audio}).forward(x).out
    np.testing.assert_allclose(out, overlap_added(x, 16, 4, change, hann(16)), atol=1e-6)


def test_what_cannot_be_joined_is_refused(saved):
    files = saved(smoother(4), smoother(6))
    with pytest.raises(rnncell.DescriptorError, match=r"gives float32 \(1, 4\).*takes.*\(1, 6\)"):
        rnncell.join(files)
    with pytest.raises(rnncell.DescriptorError, match="for 2 joined models, got 3"):
        rnncell.join([*files, files[1]], "dtln")
    with pytest.raises(rnncell.DescriptorError, match="no input 'sr'"):
        rnncell.join([files[0]] * 2, {"constants": {"sr": 1}})
    for models in files[:1], str(files[0]):
        with pytest.raises(rnncell.ModelFileError, match="two models or more"):
            rnncell.join(models)
    with pytest.raises(rnncell.ModelFileError, match="absent"):
        rnncell.join([files[0], "absent.onnx"])
