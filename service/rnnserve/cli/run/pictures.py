"""Draws a recording above what a model made of it. A long one is drawn in no more columns."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rnncell import Audio
from rnnserve.cli.run.recordings import SoundSource, opened
from rnnserve.wire.tensors import Array

_COLUMNS = 1200
_SPECTRUM_SECONDS = 0.032
_DECIBELS = (-85, -25)  # the colours' range, where a sine at full scale is 0
_MOST_LINES = 8  # more values than these are drawn as an image


def draw(audio: Audio, recording: Path, output: Path, picture: Path) -> None:
    figure = Figure(figsize=(8, 3.6), dpi=120, layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    if audio.gives_samples:
        _draw_spectra(above, recording, "before", audio)
        _draw_spectra(below, output, "after", audio)
    else:
        _draw_wave(above, recording)
        _draw_values(below, output, audio)
    below.set_xlabel("seconds")
    figure.savefig(picture)


def _columns(source: SoundSource) -> Iterator[Array]:
    """The mean of the channels, in pieces of one length."""
    for block in source.blocks(-(-source.length // _COLUMNS)):
        yield block.mean(axis=1)


def _draw_wave(axes: Axes, path: Path) -> None:
    with opened(path) as source:
        lows, highs = np.array([(each.min(), each.max()) for each in _columns(source)]).T
    seconds = np.linspace(0, source.taken / source.rate, len(lows))
    axes.fill_between(seconds, lows, highs, color="0.3", linewidth=0.4)
    axes.set(ylabel="recording", yticks=[])


def _draw_spectra(axes: Axes, path: Path, label: str, audio: Audio) -> None:
    with opened(path) as source:
        window = np.hanning(round(_SPECTRUM_SECONDS * source.rate))
        latest = np.zeros(len(window))
        spectra = []
        for column in _columns(source):
            latest = np.concatenate([latest, column])[-len(window) :]
            spectra.append(np.abs(np.fft.rfft(latest * window)) * 2 / window.sum())
    decibels = 20 * np.log10(np.transpose(spectra) + 1e-9)
    extent = (0, source.taken / source.rate, 0, source.rate / 2000)
    low, high = _DECIBELS
    axes.imshow(
        decibels, "magma", aspect="auto", vmin=low, vmax=high, origin="lower", extent=extent
    )
    axes.set(ylabel=f"{label}, kHz", ylim=(0, min(source.rate, audio.rate) / 2000))


def _draw_values(axes: Axes, path: Path, audio: Audio) -> None:
    if path.suffix.lower() == ".npy":
        rows = np.load(path, mmap_mode="r")
    else:
        rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, ndmin=2)[:, 1:]
    starts = np.arange(0, len(rows), -(-len(rows) // _COLUMNS))
    edges = np.append(starts, len(rows))
    means = np.add.reduceat(rows, starts) / np.diff(edges)[:, None]
    seconds = edges * audio.hop / audio.rate
    if rows.shape[1] > _MOST_LINES:
        axes.pcolormesh(seconds, np.arange(rows.shape[1] + 1), means.T)
    else:
        for line in means.T:
            axes.stairs(line, seconds, baseline=None, linewidth=1.5)
    axes.set(ylabel="output", xlim=(0, seconds[-1]))
