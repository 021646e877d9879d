"""What follows a record's header: the stream's state, and a memo of its latest step.

The memo answers a repeat of that step. It is the step's output if that is smaller than the state,
and otherwise the earlier state, from which the output is computed again. So a record stays small
however long the chunks are.
"""

from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from rnnserve.models.served import ServedModel
from rnnserve.stores import records as headers
from rnnserve.stores.records import HEADER_SIZE
from rnnserve.wire.tensors import Array


class RecordLayout:
    """One version's records. A *table* is a batch of them, less their memos, as one array."""

    def __init__(
        self, state_size: int, output_frame: np.dtype[Any], output_ends_state: bool
    ) -> None:
        self._dtype = np.dtype([*headers.COLUMNS.descr, ("state", np.float32, (state_size,))])
        self._end = self._dtype.itemsize
        self._without_memo = itemgetter(slice(self._end))
        self._as_bytes = np.dtype((np.void, self._end))
        self._output_frame = output_frame
        self._steps_in_state = 1 if output_ends_state else 0  # which the memo leaves out
        self._most_steps_in_memo = (self._end - HEADER_SIZE - 1) // output_frame.itemsize

    def table(self, records: list[bytes]) -> Array:
        data = bytearray().join(map(self._without_memo, records))
        return np.ndarray(len(records), self._dtype, data)

    def state(self, record: bytes) -> bytes:
        return record[HEADER_SIZE : self._end]

    def records(
        self, table: Array, earlier: list[bytes], out: Array, lengths: list[int]
    ) -> list[bytes]:
        """A table's records after the step that gave `out`, (T, rows, ...)."""
        later: list[bytes] = table.view(self._as_bytes).tolist()
        if len(out) > self._steps_in_state:
            for row, length in enumerate(lengths):
                steps = length - self._steps_in_state
                if steps > self._most_steps_in_memo:
                    later[row] += self.state(earlier[row])
                elif steps > 0:
                    later[row] += out[:steps, row].tobytes()
        return later

    def latest_output(self, record: bytes, steps: int) -> Array | None:
        """(steps, 1, ...), or None where it has to be computed again, from `rewound`."""
        if steps - self._steps_in_state > self._most_steps_in_memo:
            return None
        in_state = self._steps_in_state * self._output_frame.itemsize
        last = record[self._end - in_state : self._end]
        return np.ndarray((steps, 1), self._output_frame, record[self._end :] + last)

    def rewound(self, record: bytes) -> bytes:
        """The stream as it was before its latest step."""
        header = headers.header(record)
        return header._replace(seq=header.seq - 1).pack() + record[self._end :]


_layout = lru_cache(maxsize=1024)(RecordLayout)


def record_layout(served: ServedModel) -> RecordLayout:
    signature = served.model.stream_signature
    return _layout(signature.state_size, served.frames.output, signature.output_ends_state)
