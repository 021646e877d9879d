"""Runs a recording's blocks through a model, and writes the sound or the values that come out."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from rnncell import Audio, Graph
from rnnserve.cli.common import fail
from rnnserve.cli.run.recordings import SoundSource, resampled
from rnnserve.wire.tensors import Array

# Writes the file, and says in a few words what it holds.
Writer = Callable[[Graph, Audio, SoundSource, Iterable[Array], Path], str]

_FINE_TYPES = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE")  # those with more than 16 bits
_MOST_WAV_BYTES = 2**32 - 2**10  # its header has 32 bits for the size


def writer_for(audio: Audio, path: Path) -> Writer:
    writers: dict[str, Writer]
    if audio.gives_samples:
        gives = "sound"
        writers = {".wav": _write_sound, ".flac": _write_sound}
    else:
        gives = "values for each frame, and no sound"
        writers = {".csv": _write_table, ".txt": _write_table, ".npy": _write_array}
    if path.suffix.lower() not in writers:
        fail(f"this model gives {gives}, so {path} must end in {' or '.join(writers)}")
    return writers[path.suffix.lower()]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file with the same suffix, which takes the place of `path` only once it is whole."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{path.suffix.lower()}")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    finally:
        if temporary.exists():
            temporary.unlink()


def _through(model: Graph, blocks: Iterable[Array], channels: int) -> Iterator[Array]:
    """Each channel is a stream of its own. Results have the channels as their last axis."""
    streams = [model.stream() for _ in range(channels)]
    for block in blocks:
        yield np.stack([stream.step(x) for stream, x in zip(streams, block.T, strict=True)], -1)
    yield np.stack([stream.step([], end=True) for stream in streams], -1)


def _write_sound(
    model: Graph, audio: Audio, source: SoundSource, blocks: Iterable[Array], path: Path
) -> str:
    """With the recording's rate, channels and length."""
    channels = source.channels
    taken = resampled(blocks, source.rate, audio.rate, channels)
    given = resampled(_through(model, taken, channels), audio.rate, source.rate, channels)
    with _sound_file(path, source) as write:
        written = 0
        for block in given:  # two changes of rate may round the length either way
            kept = block[: source.taken - written]
            write(kept)
            written += len(kept)
        write(np.zeros((source.taken - written, channels), np.float32))
    return f"{source.taken / source.rate:,.1f} s at {source.rate:,} Hz"


@contextmanager
def _sound_file(path: Path, source: SoundSource) -> Iterator[Callable[[Array], None]]:
    """Its errors are `OSError`s, so that they are not taken for the recording's."""
    container = path.suffix[1:].upper()
    if container == "WAV" and 8 * source.length * source.channels > _MOST_WAV_BYTES:
        container = "RF64"
    sample_type = source.sample_type if source.sample_type in _FINE_TYPES else "PCM_16"
    if not soundfile.check_format(container, sample_type):
        sample_type = "PCM_24"

    def write(block: Array) -> None:
        with _as_os_error():
            file.write(block)

    with _as_os_error():
        file = soundfile.SoundFile(
            path, "w", source.rate, source.channels, sample_type, format=container
        )
    try:
        yield write
    finally:
        with _as_os_error():
            file.close()


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise OSError(0, error.error_string) from None


def _rows(
    model: Graph, audio: Audio, source: SoundSource, blocks: Iterable[Array]
) -> Iterator[Array]:
    """(frames, K), for the mean of the channels."""
    mono = (block.mean(axis=1, keepdims=True) for block in blocks)
    for rows in _through(model, resampled(mono, source.rate, audio.rate, 1), 1):
        yield rows[..., 0]


def _width(model: Graph) -> int:
    return int(model.outputs["out"].shape[-1])


def _write_table(
    model: Graph, audio: Audio, source: SoundSource, blocks: Iterable[Array], path: Path
) -> str:
    """Each row begins with the time at which its hop does."""
    width = _width(model)
    names = ["value"] if width == 1 else [f"value_{column}" for column in range(width)]
    count = 0
    with path.open("w", encoding="ascii") as file:
        print("seconds", *names, sep=",", file=file)
        for rows in _rows(model, audio, source, blocks):
            seconds = np.arange(count, count + len(rows)) * audio.hop / audio.rate
            np.savetxt(file, np.column_stack([seconds, rows]), "%.9g", delimiter=",")
            count += len(rows)
    return _rows_summary(count, audio)


def _write_array(
    model: Graph, audio: Audio, source: SoundSource, blocks: Iterable[Array], path: Path
) -> str:
    """numpy pads a header so that its first size can grow, so it is written again in place."""
    count = 0
    with path.open("wb") as file:

        def write_header() -> None:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, _width(model))}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for rows in _rows(model, audio, source, blocks):
            file.write(rows.astype("<f4").tobytes())
            count += len(rows)
        write_header()
    return _rows_summary(count, audio)


def _rows_summary(count: int, audio: Audio) -> str:
    return f"{count:,} rows, one every {1000 * audio.hop / audio.rate:g} ms"
