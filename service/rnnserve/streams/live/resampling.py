"""Between a caller's samples and float32 ones at the model's rate."""

import numpy as np
import soxr

from rnnserve.streams.live.formats import F32, SampleFormat

RESAMPLER_BYTES = 2**20  # two of soxr's filters, at the most awkward ratio

_PIECE = 4096  # samples that are converted at a time
_NOTHING = np.empty(0, np.float32)


class Resampler:
    """Both ways. Input is converted only as it is needed, so a long message takes no long turn."""

    def __init__(self, format: SampleFormat, caller_rate: int, model_rate: int) -> None:
        self.unconverted = bytearray()
        self._format = format
        self._inward = soxr.ResampleStream(caller_rate, model_rate, 1)
        self._outward = soxr.ResampleStream(model_rate, caller_rate, 1)
        self._owed = 0  # samples that went in and have not come out yet

    def take_input(self, wanted_bytes: int) -> bytes:
        """At least this much of the model's samples, if the input reaches that far."""
        size = self._format.size
        converted = b""
        while len(converted) < wanted_bytes and len(self.unconverted) >= size:
            count = min(len(self.unconverted) // size, _PIECE)
            samples = self._format.decode(self.unconverted[: count * size])
            del self.unconverted[: count * size]
            self._owed += count
            converted += self._inward.resample_chunk(samples).tobytes()
        return converted

    def end_input(self) -> bytes:
        """The model's samples that the filter still holds."""
        rest: bytes = self._inward.resample_chunk(_NOTHING, last=True).tobytes()
        return rest

    def convert_output(self, data: bytes) -> bytes:
        samples = self._outward.resample_chunk(F32.decode(data))
        self._owed -= len(samples)
        return self._format.encode(samples).tobytes()

    def end_output(self) -> bytes:
        """The rest. Each filter rounds its count, so this makes as many come out as went in."""
        rest = self._outward.resample_chunk(_NOTHING, last=True)[: self._owed]
        return self._format.encode(np.pad(rest, (0, self._owed - len(rest)))).tobytes()
