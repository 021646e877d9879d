"""One live stream: input that waits to become frames, a state, and the way to its end."""

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

import numpy as np

from rnnserve.streams.live.formats import F32, SampleFormat
from rnnserve.streams.live.model import Chunk, LiveModel
from rnnserve.streams.live.resampling import RESAMPLER_BYTES, Resampler
from rnnserve.support.resources.budget import Reservation
from rnnserve.wire.problems import Problem

MAX_WAITING_BYTES = 2**20  # of input, past which the caller is not read
LEAST_CHUNK = 8  # frames that a batch takes from a stream that has them, however large the model

_USUAL_WAITING_BYTES = 2**14  # which are reserved from the start
_BUFFER_FACTOR = 2  # a bytearray keeps its memory until half of it has been taken
_BOOKKEEPING_BYTES = 2**15  # its objects, its tasks, and its connection's
_RESAMPLED_FRAMES = 32  # that are made ahead: enough for the batcher to see a backlog
_COPIES_OF_CHUNK = 4  # on its way through a batch


class Listener(Protocol):
    def on_output(self, data: bytes) -> None: ...

    def on_room(self) -> None:
        """The stream was full, and takes input again."""

    def on_end(self, problem: Problem | None) -> None:
        """No more output will come."""


class LiveStream:
    """Its transport feeds it while it is not full, and pauses it while output cannot leave."""

    listener: Listener

    def __init__(
        self,
        model: LiveModel,
        format: SampleFormat,
        rate: int | None,
        memory: Reservation,
        enqueue: Callable[[LiveStream, int], None],
    ) -> None:
        """`enqueue` gets the stream and the count of its frames, whenever it is ready to run."""
        self.model = model
        self.owner = memory.owner
        self.is_full = False
        self.is_over = False
        self.ready_at = perf_counter()  # when it last had frames to run
        self._enqueue = enqueue
        self._is_queued = False  # or running
        self._is_paused = False

        audio = model.audio
        is_resampled = audio is not None and rate not in (None, audio.rate)
        self._memory = memory
        base_bytes = _base_bytes(model) + (RESAMPLER_BYTES if is_resampled else 0)
        memory.add_now(base_bytes + _USUAL_WAITING_BYTES)
        self._state = np.zeros((1, model.signature.state_size), np.float32)

        self._frames = bytearray()  # at the model's rate
        self._waiting = self._frames  # where the caller's bytes go
        self._resampler = None
        if audio and rate and is_resampled:
            self._resampler = Resampler(format, rate, audio.rate)
            self._waiting = self._resampler.unconverted
        self._caller_format = format
        self._input_format = F32 if is_resampled else format
        self._frame_bytes = model.frame_steps * model.input_size * self._input_format.size
        self._most_waiting = max(MAX_WAITING_BYTES, self._frame_bytes)
        self._reserved_waiting = _USUAL_WAITING_BYTES
        self._output_format = self._input_format if model.gives_samples else F32

        self._is_ending = False  # the caller has said so
        self._is_input_over = False  # and all its whole frames have been taken
        self._has_last_chunk = False
        self._last_problem: Problem | None = None

    # What the transport calls.

    def feed(self, data: bytes) -> None:
        if self._is_ending or self.is_over:
            return
        waiting = len(self._waiting) + len(data)
        needed = _BUFFER_FACTOR * waiting
        if needed > self._reserved_waiting:
            try:
                self._memory.add_now(needed - self._reserved_waiting)
            except Problem as problem:
                self.finish(problem.detached())
                return
            self._reserved_waiting = needed
        self._waiting += data
        self.is_full = waiting >= self._most_waiting
        self._go_on()

    def end(self, problem: Problem | None = None) -> None:
        """No more input will come. The listener gets the rest of the output, and then `problem`."""
        if not self._is_ending:
            self._is_ending = True
            self._last_problem = problem
            self._go_on()

    def pause(self) -> None:
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        self._go_on()

    def finish(self, problem: Problem | None) -> None:
        """End at once, and drop the input that is waiting."""
        if not self.is_over:
            self.close()
            self.listener.on_end(problem)

    def close(self) -> None:
        self.is_over = True
        self.is_full = False
        self._waiting.clear()

    # What the batcher calls.

    def take(self, most_frames: int) -> Chunk:
        frames = min(len(self._frames) // self._frame_bytes, most_frames)
        size = frames * self._frame_bytes
        is_end = self._has_last_chunk and frames < most_frames
        if is_end:
            self._has_last_chunk = False
            frames += 1
            size = len(self._frames)
        data = self._frames[:size]
        del self._frames[:size]
        return Chunk(frames, data, is_end, self._input_format, self._output_format, self._state)

    def deliver(self, output: bytes) -> None:
        """The output of the chunk that was taken."""
        if self._resampler and self.model.gives_samples:
            output = self._resampler.convert_output(output)
        self._give(output)
        self._is_queued = False
        self._go_on()

    def _give(self, output: bytes) -> None:
        if output:
            self.listener.on_output(output)

    def _go_on(self) -> None:
        """Queue for a batch, or end, if it is time to."""
        if self._is_queued or self._is_paused or self.is_over:
            return
        if self._resampler:
            wanted = _RESAMPLED_FRAMES * self._frame_bytes - len(self._frames)
            self._frames += self._resampler.take_input(wanted)
        if self._reserved_waiting > _USUAL_WAITING_BYTES:
            self._give_back_room()
        if self._is_ending and not self._is_input_over and len(self._frames) < self._frame_bytes:
            self._end_input()

        frames = len(self._frames) // self._frame_bytes + self._has_last_chunk
        if frames:
            self._is_queued = True
            self.ready_at = perf_counter()
            self._enqueue(self, frames)
        elif self._is_ending:
            if self._resampler and self.model.gives_samples:
                self._give(self._resampler.end_output())
            self.finish(self._last_problem)

    def _give_back_room(self) -> None:
        waiting = len(self._waiting)
        needed = max(_BUFFER_FACTOR * waiting, _USUAL_WAITING_BYTES)
        if needed < self._reserved_waiting:
            self._memory.give_back(self._reserved_waiting - needed)
            self._reserved_waiting = needed
        if self.is_full and waiting < self._most_waiting:
            self.is_full = False
            self.listener.on_room()

    def _end_input(self) -> None:
        """Once less than a frame is left. Audio has one more chunk, which flushes the model."""
        self._is_input_over = True
        is_audio = self.model.audio is not None
        unit = self._caller_format.size if is_audio else self._frame_bytes
        extra = len(self._waiting) % unit
        if extra:
            del self._waiting[-extra:]
            what = "sample" if is_audio else "frame"
            detail = f"the input ended {extra} bytes into a {what}, which has {unit}"
            self._last_problem = self._last_problem or Problem("invalid_tensor", detail)
        if self._resampler:
            self._frames += self._resampler.end_input()
        self._has_last_chunk = is_audio


def _base_bytes(model: LiveModel) -> int:
    """What a stream holds, or adds to a batch."""
    state = 2 * model.signature.state_size
    chunk = _COPIES_OF_CHUNK * LEAST_CHUNK * model.frame_values
    return F32.size * (state + chunk) + _BOOKKEEPING_BYTES
