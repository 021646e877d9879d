"""Sound files, a block at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr

from rnnserve.cli.common import fail, failing_on
from rnnserve.wire.tensors import Array

_BLOCK_SAMPLES = 2**16  # over all channels
_LEAST_RATE = 1000  # below it the header is damaged, and resampling a block would fill the memory


class SoundSource:
    def __init__(self, file: soundfile.SoundFile) -> None:
        self._file = file
        self.rate: int = file.samplerate
        self.channels: int = file.channels
        self.length: int = file.frames  # in samples of one channel
        self.sample_type: str = file.subtype
        self.taken = 0  # how much of the length has been read

    def blocks(self, size: int | None = None) -> Iterator[Array]:
        """Each (samples, channels), in float32 with a full scale of 1."""
        size = size or _BLOCK_SAMPLES // self.channels
        while len(block := self._file.read(size, "float32", always_2d=True)):
            self.taken += len(block)
            yield block


@contextmanager
def opened(path: Path) -> Iterator[SoundSource]:
    # Python opens it, since libsndfile's own message does not say why it could not.
    with failing_on(), path.open("rb") as stream:
        try:
            with soundfile.SoundFile(stream.fileno(), closefd=False) as file:
                if not file.frames:
                    fail(f"{path} holds no samples")
                if file.samplerate < _LEAST_RATE:
                    fail(f"{path} has a rate of {file.samplerate} Hz, which is too low for sound")
                yield SoundSource(file)
        except soundfile.LibsndfileError as error:
            fail(f"cannot read {path} as sound, such as WAV or FLAC: {error.error_string}")


def resampled(blocks: Iterable[Array], rate: int, new_rate: int, channels: int) -> Iterator[Array]:
    """The output is not delayed against the input."""
    if rate == new_rate:
        yield from blocks
        return
    resampler = soxr.ResampleStream(rate, new_rate, channels)
    for block in blocks:
        yield resampler.resample_chunk(block)
    yield resampler.resample_chunk(np.zeros((0, channels), np.float32), last=True)
