"""Find the speech in a WAV file with Silero VAD, a frame at a time as a live call would.

    pip install matplotlib soundfile soxr
    pip download --no-deps silero-vad==6.3 && python -m zipfile -e silero_vad-6.3-*.whl silero
    rnnserve serve silero/silero_vad/data/silero_vad_16k.safetensors \\
        --descriptor examples/silero_vad.json --name vad &
    python examples/vad.py examples/speech.wav --plot vad.png
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from matplotlib.figure import Figure

from rnnserve.client import Client, Error

RATE = 16_000
HOP, CONTEXT = 512, 64  # a frame is 32 ms of new samples, after the last few of the frame before
THRESHOLD = 0.5
SHORTEST = 0.2  # seconds, of a pause and of a span of speech


def read_audio(path: str) -> np.ndarray:
    with Path(path).open("rb") as file:
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def speech_probabilities(client: Client, cell: str, audio: np.ndarray) -> np.ndarray:
    padded = np.pad(audio, (CONTEXT, -len(audio) % HOP))
    frames = (padded[start : start + CONTEXT + HOP] for start in range(0, len(audio), HOP))
    with client.stream(cell) as stream:
        return np.array([stream.step(frame[None]).item() for frame in frames])


def speech_spans(probabilities: np.ndarray) -> list[tuple[float, float]]:
    """The start and the end of each, in seconds."""
    spans: list[tuple[float, float]] = []
    for frame in np.flatnonzero(probabilities > THRESHOLD):
        start, end = frame * HOP / RATE, (frame + 1) * HOP / RATE
        if spans and start - spans[-1][1] < SHORTEST:
            start, _ = spans.pop()
        spans.append((start, end))
    return [(start, end) for start, end in spans if end - start >= SHORTEST]


def plot(path: str, audio: np.ndarray, probabilities: np.ndarray) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    sound, speech = figure.subplots(2, sharex=True)
    sound.plot(np.arange(len(audio)) / RATE, audio, color="0.3", linewidth=0.4)
    for start, end in speech_spans(probabilities):
        sound.axvspan(start, end, color="tab:green", alpha=0.25, linewidth=0)
    sound.set(ylabel="audio", yticks=[])
    edges = np.arange(len(probabilities) + 1) * HOP / RATE
    speech.stairs(probabilities, edges, color="tab:green", linewidth=1.5, baseline=None)
    speech.set(ylabel="P(speech)", xlabel="seconds", xlim=(0, edges[-1] or 1), ylim=(-0.05, 1.05))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("audio", help="a WAV file, of any rate and any number of channels")
    parser.add_argument("--plot", default="vad.png", help="the picture to write")
    parser.add_argument("--cell", default="vad")
    parser.add_argument("--url")
    options = parser.parse_args()
    try:
        audio = read_audio(options.audio)
        # A server that was started for the first time a moment ago is still compiling.
        with Client(options.url, retry_for=90) as client:
            probabilities = speech_probabilities(client, options.cell, audio)
        for start, end in speech_spans(probabilities):
            print(f"speech from {start:.2f} to {end:.2f} s")
        plot(options.plot, audio, probabilities)
    except soundfile.LibsndfileError as error:
        sys.exit(f"error: {options.audio}: {error.error_string}")
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {options.plot}")


if __name__ == "__main__":
    main()
