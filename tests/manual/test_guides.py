"""Each guide works from start to end, and gives what it says."""

import re

import numpy as np
import pytest
import soundfile

import rnncell
from tests import optional
from tests.browser import chromium
from tests.manual.reader import Reader

pytestmark = pytest.mark.slow


@pytest.fixture
def reader(tmp_path):
    with Reader(tmp_path) as reader:
        yield reader


def test_from_pytorch_to_served(reader, capsys):
    reader.follow("pytorch.md")
    assert capsys.readouterr().out == ", free of charge\n"


def test_from_onnx_runtime_or_triton(reader, shared):
    reader.follow("onnx-runtime.md", shared / "models/silero_vad/silero_vad.onnx")
    bare, described = reader.printed.values()
    assert "runs on: ONNX Runtime" in bare
    assert "runs on: slot program" in described
    assert np.ptp(reader.variables["served"]) > 0.9  # it has heard both speech and silence


def test_forecasting(reader):
    reader.follow("forecasting.md")
    forecast, actual = reader.variables["forecast"], reader.variables["actual"]
    assert np.abs(forecast - actual).mean() < actual.std() / 4


def test_releasing_and_rolling_back(reader):
    reader.follow("releasing.md")
    old, new = (rnncell.load(f"demand-{name}.safetensors").version for name in ("v1", "v2"))
    assert reader.variables["errors"]["version"] < reader.variables["errors"]["previous"]
    assert new in reader.printed["rnnserve streams demand"]
    assert "moved 1 stream" in reader.printed["rnnserve migrate demand"]
    assert reader.variables["client"].cell("demand")["version"] == old


def test_audio(reader, shared):
    optional.node()
    reader.follow("audio.md", shared / "models/gtcrn/gtcrn.onnx")

    noisy, clean = (soundfile.read(file)[0] for file in ("examples/speech.wav", "clean.wav"))
    sentence = slice(6_400, 24_000)
    burst = slice(52_000, 62_000)
    assert np.std(clean[sentence] - noisy[sentence]) < noisy[sentence].std() / 3
    assert clean[burst].std() < noisy[burst].std() / 100
    assert (reader.folder / "denoised.png").read_bytes().startswith(b"\x89PNG")
    for caller in "python", "node":
        np.testing.assert_allclose(soundfile.read(f"clean-{caller}.wav")[0], clean, atol=2**-14)

    with chromium(microphone=reader.folder / "examples/speech.wav") as browser:
        page = browser.new_page(permissions=["microphone"])
        page.goto(f"http://localhost:{reader.site_port}")
        page.get_by_role("button").click()
        page.get_by_text(re.compile(r"[1-9] s cleaned")).wait_for()
