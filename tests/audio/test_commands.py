"""`rnnserve run`, and --join and the shipped descriptors in the other commands."""

import json
import os
import re
import shlex
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import rnncell
from tests import optional
from tests.audio.models import graph_of, noise, parsed, smoother
from tests.engine.processes import ROOT


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    """`halve` halves a recording at 8 kHz, and `detect` gives two values every 10 ms."""
    monkeypatch.chdir(tmp_path)
    text = "halve (float[80] x) => (float[80] y) <float half = {0.5}> { y = Mul(x, half) }"
    onnx.save(parsed(text), "halve.onnx")
    audio = {"rate": 8000, "frame": 80, "hop": 40, "window": "hann", "output": "samples"}
    Path("halve.json").write_text(json.dumps({"audio": audio}))
    rnncell.Graph("halve.onnx", "halve.json").save("halve")
    graph_of(smoother(80, 2), frame=80, hop=80).save("detect")
    soundfile.write("in.wav", noise(1000), 8000, "FLOAT")


def tones(rate, channels):
    """Another in each channel. They fade in and out, so that resampling keeps them whole."""
    times = np.arange(rate * 2 + 1)[:, None] / rate
    fade = np.sin(np.pi * times / times[-1]) ** 2
    return 0.8 * fade * np.sin(2 * np.pi * times * (300 + 250 * np.arange(channels)))


@pytest.mark.parametrize(
    ("file", "rate", "channels", "sample_type", "output", "output_type", "error"),
    [
        ("a.wav", 8000, 1, "PCM_16", "out.wav", "PCM_16", 1e-4),
        ("a.wav", 44_100, 2, "PCM_24", "out.wav", "PCM_24", 1e-4),
        ("a.flac", 44_100, 2, "PCM_24", "OUT.FLAC", "PCM_24", 1e-4),
        ("a.wav", 48_000, 6, "FLOAT", "out.flac", "PCM_24", 1e-4),
        ("née [1].WAV", 11_025, 1, "PCM_32", "out.wav", "PCM_32", 1e-4),
        ("a.wav", 22_050, 2, "PCM_U8", "out.wav", "PCM_16", 1e-2),
        ("a.wav", 8000, 1, "ULAW", "out.wav", "PCM_16", 2e-2),
        ("a.aiff", 4000, 1, "PCM_16", "out.wav", "PCM_16", 1e-4),
    ],
)
def test_sound_keeps_its_rate_channels_length_and_timing(
    run, file, rate, channels, sample_type, output, output_type, error
):
    sound = tones(rate, channels)
    soundfile.write(file, sound, rate, sample_type)
    assert f"wrote {output}: 2.0 s" in run("run", "halve", file, output)
    out, out_rate = soundfile.read(output, always_2d=True)
    assert (out_rate, out.shape) == (rate, sound.shape)
    assert soundfile.info(output).subtype == output_type
    np.testing.assert_allclose(out, sound / 2, atol=error)


def test_a_wav_file_whose_header_was_written_before_its_length_was_known(run):
    soundfile.write("piped.wav", tones(8000, 1), 8000)
    data = bytearray(Path("piped.wav").read_bytes())
    for size in data.index(b"RIFF") + 4, data.index(b"data") + 4:
        data[size : size + 4] = b"\xff" * 4
    Path("piped.wav").write_bytes(data)
    run("run", "halve", "piped.wav", "out.wav")
    np.testing.assert_allclose(soundfile.read("out.wav")[0], tones(8000, 1)[:, 0] / 2, atol=1e-4)


def test_values_are_those_of_forward_on_the_mean_of_the_channels(run):
    stereo = noise(140_002).reshape(-1, 2)
    soundfile.write("in.wav", stereo, 8000, "FLOAT")
    expected = rnncell.load("detect").forward(stereo.mean(axis=1)).out
    run("run", "detect", "in.wav", "out.npy")
    assert np.array_equal(np.load("out.npy"), expected)
    assert "876 rows, one every 10 ms" in run("run", "detect", "in.wav", "out.csv")
    assert Path("out.csv").read_text().startswith("seconds,value_0,value_1\n")
    table = np.loadtxt("out.csv", delimiter=",", skiprows=1)
    assert np.array_equal(np.float32(table[:, 1:]), expected)
    np.testing.assert_allclose(table[:, 0], np.arange(876) / 100)


def test_a_long_recording_is_never_held_whole(run):
    soundfile.write("long.wav", noise(4_000_000), 8000)
    tracemalloc.start()
    try:
        run("run", "halve", "long.wav", "out.wav")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < Path("long.wav").stat().st_size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("halve in.wav in.wav", "would overwrite in.wav"),
        ("halve in.wav ./link.wav", "would overwrite in.wav"),
        ("halve in.wav hard.wav", "would overwrite in.wav"),
        ("halve in.wav halve", "would overwrite halve"),
        ("halve in.wav out.wav --plot in.wav", "would overwrite in.wav"),
        ("halve in.wav out.wav --plot out.doc", "must end in one of .png"),
        ("halve in.wav out.csv", "gives sound, so out.csv must end in .wav or .flac"),
        ("detect in.wav out.wav", "gives values for each frame, and no sound"),
        ("halve in.wav absent/out.wav", "cannot write absent/out.wav: No such file"),
        ("halve absent.wav out.wav", "absent.wav: No such file"),
        ("halve halve.json out.wav", "cannot read halve.json as sound"),
        ("halve empty.wav out.wav", "holds no samples"),
        ("halve nan.wav earlier.wav", "nan.wav: x holds NaN"),
        ("halve cut.flac earlier.wav", "cannot read cut.flac"),
        ("halve.onnx in.wav out.wav", "nothing says how halve.onnx takes audio"),
        ("halve.onnx halve.onnx in.wav out.wav", "pass --join"),
        ("halve.onnx in.wav out.wav --join", "two model files or more"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_no_file(run, arguments, cause):
    Path("link.wav").symlink_to("in.wav")
    Path("hard.wav").hardlink_to("in.wav")
    shutil.copy("in.wav", "earlier.wav")
    soundfile.write("empty.wav", np.zeros(0), 8000)
    soundfile.write("nan.wav", [0, np.nan], 8000, "FLOAT")
    soundfile.write("cut.flac", noise(100_000), 8000)
    Path("cut.flac").write_bytes(Path("cut.flac").read_bytes()[:50_000])
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert cause in run("run", *arguments.split(), fails=True)
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_pipe_cannot_be_plotted(run):
    os.mkfifo("pipe")
    assert "is a pipe" in run("run", "halve", "pipe", "out.wav", "--plot", "out.png", fails=True)


def test_every_command_joins(run, server, client, name):
    joined = ["halve.onnx", "halve.onnx", "--join", "--descriptor", "halve.json"]
    x = noise(1000)
    run("run", *joined, "in.wav", "out.wav")
    np.testing.assert_allclose(soundfile.read("out.wav")[0], x / 4, atol=1e-6)
    run("convert", *joined, "saved")
    np.testing.assert_allclose(rnncell.load("saved").forward(x).out, x / 4, atol=1e-6)
    run("push", *joined, "--name", name, "--url", server.url)
    np.testing.assert_allclose(client.forward(name, x).out, x / 4, atol=1e-6)
    assert "audio: 8,000 Hz in hops of 40 samples, with a delay of 40" in run("inspect", *joined)
    assert "times real time" in run("bench", *joined, "--seconds", 0)


@pytest.mark.slow
def test_inspect_suggests_by_the_signature_and_not_by_the_name(run, shared):
    shutil.copy(shared / "models/gtcrn/gtcrn_simple.onnx", "silero.onnx")
    shutil.copy("halve.onnx", "gtcrn.onnx")
    assert "--descriptor gtcrn" in run("inspect", "silero.onnx")
    assert "shipped" not in run("inspect", "silero.onnx", "--descriptor", "gtcrn")
    assert "shipped" not in run("inspect", "gtcrn.onnx")
    stages = [shared / f"models/dtln/model_{number}.onnx" for number in (1, 2)]
    for number, stage in enumerate(stages, 1):
        assert re.search(f"part {number} .* --join --descriptor dtln", run("inspect", stage))
    assert "--descriptor dtln" in run("inspect", *stages, "--join", fails=True)
    assert "descriptor 'dtln'" in run("run", *stages, "--join", "in.wav", "out.wav")


@pytest.mark.slow
def test_the_manuals_commands_find_the_two_sentences_of_a_recording(run, shared):
    optional.module("matplotlib")
    Path("examples").symlink_to(ROOT / "examples")
    for folder in "silero_vad", "dtln":
        for file in (shared / "models" / folder).glob("*.onnx"):
            Path(file.name).symlink_to(file)
    manual = (ROOT / "docs/audio.md").read_text("utf-8")
    for command in re.findall(r"^rnnserve ((?:run|convert) .*)", manual, re.MULTILINE):
        run(*shlex.split(command))

    seconds, speech = np.loadtxt("speech.csv", delimiter=",", skiprows=1).T
    heard = seconds[speech > 0.6]
    spans = [
        (each[0], each[-1]) for each in np.split(heard, np.flatnonzero(np.diff(heard) > 0.3) + 1)
    ]
    np.testing.assert_allclose(spans, [[0.4, 1.51], [4.4, 5.93]], atol=0.1)  # as it was mixed
    assert Path("vad.png").read_bytes().startswith(b"\x89PNG")
    assert rnncell.load("dtln.safetensors").descriptor.audio.hop == 128
