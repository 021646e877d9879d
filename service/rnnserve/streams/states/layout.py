"""What the pieces of a stream's record hold.

A checkpoint is the stream's state, and a memo of the step that led to it. The memo answers a repeat
of that step. It is the step's output if that is smaller than the state. Otherwise it is the earlier
state, from which the output is computed again, and the last frame of the output. So a checkpoint
stays small however long the chunks are. Either memo leaves out a frame that the state ends with.

A piece of the log is a step's inputs, one after another in the model's order.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

import rnncell
from rnnserve.models.served import FrameTypes, ServedModel
from rnnserve.stores.records import MOST_LOGGED_FRAMES
from rnnserve.streams.states.chunks import chunks_in
from rnnserve.wire.tensors import Array


class RecordLayout:
    def __init__(self, signature: rnncell.StreamSignature, frames: FrameTypes) -> None:
        self.state_bytes = 4 * signature.state_size
        self.runs = frames.runs  # in which a log's length is counted
        self._signature = signature
        self._state_size = signature.state_size
        self._state_type: np.dtype[Any] = np.dtype((np.void, self.state_bytes))
        self._inputs = tuple(frames.inputs.items())
        self._input_bytes = sum(frame.itemsize for _, frame in self._inputs)
        self._output = frames.output
        self._frames_in_state = 1 if signature.output_ends_state else 0
        self._most_frames_in_memo = self._frames_smaller_than_state(frames.output.itemsize)
        run_bytes = self._input_bytes * (frames.audio.hop if frames.audio else 1)
        # Once the log would be as large as the state, a checkpoint is the smaller thing to keep.
        self.most_logged_frames = min(
            self._frames_smaller_than_state(run_bytes), _longest_replay(signature)
        )

    def _frames_smaller_than_state(self, frame_bytes: int) -> int:
        return max(self.state_bytes - 1, 0) // max(frame_bytes, 1)

    def rows(self, states: list[bytes]) -> Array:
        """A copy, as the model's `step` takes it."""
        return np.ndarray((len(states), self._state_size), np.float32, bytearray().join(states))

    def states(self, rows: Array) -> list[bytes]:
        if not self.state_bytes:
            return [b""] * len(rows)
        states: list[bytes] = rows.view(self._state_type).ravel().tolist()
        return states

    def state(self, checkpoint: bytes) -> bytes:
        return checkpoint[: self.state_bytes]

    def checkpoint(self, state: bytes, earlier: bytes, out: Array, row: int, length: int) -> bytes:
        """After a step of `length` frames from the state `earlier`. `out` is (steps, rows, ...)."""
        if self._signature.audio:
            length = self._out_length(state, length)
        frames = length - self._frames_in_state
        if not frames:
            return state
        if frames <= self._most_frames_in_memo:
            return state + out[:frames, row].tobytes()
        return state + earlier + out[length - 1 : frames, row].tobytes()

    def _out_length(self, state: bytes, length: int) -> int:
        """The frames that a step of `length` gave, which led to this state. Audio's differ."""
        if self._signature.audio is None or not length:
            return length
        [out_length] = self._signature.out_lengths(self.rows([self.state(state)])) or [length]
        return out_length

    def remembered_output(self, checkpoint: bytes, length: int) -> Array | None:
        """(frames, 1, ...), or None where it has to be computed again."""
        length = self._out_length(checkpoint, length)
        if not length:
            return np.zeros((0, 1), self._output)
        if length - self._frames_in_state > self._most_frames_in_memo:
            return None
        data = checkpoint[self.state_bytes :] + self._frame_in_state(checkpoint)
        return np.ndarray((length, 1), self._output, data)

    def earlier_state(self, checkpoint: bytes) -> bytes:
        """Where `remembered_output` gives None."""
        return checkpoint[self.state_bytes : 2 * self.state_bytes]

    def has_whole_output(self, checkpoint: bytes) -> bool:
        """Whether its step can be answered again without the weights that computed it."""
        return len(checkpoint) < 2 * self.state_bytes

    def last_output(self, checkpoint: bytes) -> Array | None:
        """(1, ...). None after a long step of the first release, which did not keep it."""
        if self._frames_in_state:
            data = self._frame_in_state(checkpoint)
        else:
            skipped = 1 if self.has_whole_output(checkpoint) else 2
            data = checkpoint[skipped * self.state_bytes :][-self._output.itemsize :]
        return np.ndarray(1, self._output, data) if data else None

    def has_memos_like(self, other: RecordLayout) -> bool:
        return (self._output, self._frames_in_state) == (other._output, other._frames_in_state)

    def _frame_in_state(self, checkpoint: bytes) -> bytes:
        start = self.state_bytes - self._frames_in_state * self._output.itemsize
        return checkpoint[start : self.state_bytes]

    def logged(self, inputs: Mapping[str, Array], lengths: list[int]) -> list[bytes]:
        """Each row of a batch as a piece of the log. `inputs` are in the model's order."""
        main, *further = inputs.values()
        pieces = chunks_in(main, lengths)
        for array in further:
            pieces = map(bytes.__add__, pieces, chunks_in(array, lengths), strict=True)
        return list(pieces)

    def frames_in(self, pieces: list[bytes]) -> int:
        return sum(map(len, pieces)) // self._input_bytes

    def batch_of(self, logs: list[list[bytes]]) -> tuple[dict[str, Array], list[int]]:
        """Some pieces of each stream's log, as a batch's inputs and its rows' lengths."""
        lengths = list(map(self.frames_in, logs))
        inputs = {name: np.zeros((max(lengths), len(logs)), frame) for name, frame in self._inputs}
        for row, pieces in enumerate(logs):
            start = 0
            for piece in pieces:
                count = len(piece) // self._input_bytes
                offset = 0
                for name, frame in self._inputs:
                    frames = np.ndarray(count, frame, piece, offset)
                    inputs[name][start : start + count, row] = frames
                    offset += count * frame.itemsize
                start += count
        return inputs, lengths


_layouts: WeakKeyDictionary[ServedModel, RecordLayout] = WeakKeyDictionary()


def record_layout(served: ServedModel) -> RecordLayout:
    layout = _layouts.get(served)
    if layout is None:
        layout = _layouts[served] = RecordLayout(served.model.stream_signature, served.frames)
    return layout


def _longest_replay(signature: rnncell.StreamSignature) -> int:
    """A replay is one call of the model, which may limit its steps."""
    frames = MOST_LOGGED_FRAMES
    while frames:
        try:
            signature.cost(frames, 1)
        except rnncell.TensorError:
            frames -= 1
        else:
            break
    return frames
