"""The programs in examples/ and the manuals' code, as a user would run them."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests import optional
from tests.engine.processes import ROOT


def example(name, *arguments, server):
    command = [sys.executable, ROOT / "examples" / name, *arguments, "--url", server.url]
    return subprocess.check_output(command, text=True)


@pytest.mark.slow
def test_vad_finds_the_two_sentences_and_neither_the_tone_nor_the_hiss(
    run, server, shared, tmp_path
):
    soundfile, soxr, _ = map(optional.module, ("soundfile", "soxr", "matplotlib"))
    weights = shared / "models/silero_vad/silero_vad_16k.safetensors"
    descriptor = ROOT / "examples/silero_vad.json"
    run("push", weights, "--descriptor", descriptor, "--name", "vad", "--url", server.url)
    audio, rate = soundfile.read(original := ROOT / "examples/speech.wav")
    stereo = soxr.resample(audio, rate, 44_100)[:, None].repeat(2, axis=1)
    soundfile.write(tmp_path / "stereo.wav", stereo, 44_100, "PCM_24")
    for file in original, tmp_path / "stereo.wav":
        plot = tmp_path / f"{file.stem}.png"
        text = example("vad.py", file, "--plot", plot, server=server)
        spans = np.float32(re.findall(r"from (\S+) to (\S+) s", text))
        np.testing.assert_allclose(spans, [[0.4, 1.51], [4.4, 5.93]], atol=0.1)  # as it was mixed
        assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_training_learns_more_than_the_letters_frequencies(server):
    text = example("train.py", "--updates", "100", server=server)
    before, after = map(float, re.findall(r"training: (\S+) bits", text))
    assert before > 6
    assert after < 3.5  # frequencies alone give about 4.6


@pytest.mark.parametrize("page", ["client.md", "triton.md"])
def test_the_manuals_code_runs(server, page):
    if page == "triton.md":
        optional.module("tritonclient")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    code = "\n".join(blocks)
    assert "127.0.0.1:8000" in code
    exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), {})
