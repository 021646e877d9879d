"""What follows a record's header: the stream's state, and a memo of its latest step.

The memo answers a repeat of that step. It is the step's output if that is smaller than the state,
and otherwise the earlier state, from which the output is computed again. So a record stays small
however long the chunks are.
"""

from operator import itemgetter
from typing import Any

import numpy as np

import rnncell
from rnnserve.stores import records as headers
from rnnserve.stores.records import HEADER_SIZE
from rnnserve.wire.tensors import Array


class RecordLayout:
    """One version's records. A *table* is a batch of them, less their memos, as one array."""

    def __init__(self, descriptor: rnncell.Descriptor, output_frame: np.dtype[Any]) -> None:
        self._has_c = descriptor.kind == "lstm"
        layer = [("c", np.float32, (descriptor.hidden_size,))] if self._has_c else []
        layer.append(("h", np.float32, (descriptor.state_size,)))
        self._dtype = np.dtype([*headers.COLUMNS.descr, ("state", layer, (descriptor.num_layers,))])
        self._end = end = self._dtype.itemsize
        self._without_memo, self._as_bytes = itemgetter(slice(end)), np.dtype((np.void, end))
        self._output_frame = output_frame
        # Without output layers, the last step of the output is the top layer's h, as is the
        # end of the state.
        self._steps_in_state = 0 if descriptor.output_layers else 1
        self._most_steps_in_memo = (end - HEADER_SIZE - 1) // output_frame.itemsize

    def table(self, records: list[bytes]) -> Array:
        data = bytearray().join(map(self._without_memo, records))
        return np.ndarray(len(records), self._dtype, data)

    def states(self, table: Array) -> dict[str, Array]:
        """Views of h, and of c if there is one, as (layers, rows, width)."""
        layers = table["state"].T
        return {"h": layers["h"], "c": layers["c"]} if self._has_c else {"h": layers["h"]}

    def blank_table(self) -> Array:
        return np.zeros(1, self._dtype)

    def state(self, record: bytes) -> bytes:
        return record[HEADER_SIZE : self._end]

    def records(
        self, table: Array, earlier: list[bytes], out: Array, lengths: list[int]
    ) -> list[bytes]:
        """A table's records after the step that gave `out`, (T, rows, ...)."""
        later: list[bytes] = table.view(self._as_bytes).tolist()
        if len(out) > self._steps_in_state:
            for i, length in enumerate(lengths):
                if (steps := length - self._steps_in_state) > self._most_steps_in_memo:
                    later[i] += self.state(earlier[i])
                elif steps > 0:
                    later[i] += out[:steps, i].tobytes()
        return later

    def latest_output(self, record: bytes, steps: int) -> Array | None:
        """(steps, 1, ...), or None where it has to be computed again, from `rewound`."""
        if steps - self._steps_in_state > self._most_steps_in_memo:
            return None
        last = record[self._end - self._steps_in_state * self._output_frame.itemsize : self._end]
        return np.ndarray((steps, 1), self._output_frame, record[self._end :] + last)

    def rewound(self, record: bytes) -> bytes:
        """The stream as it was before its latest step."""
        header = headers.header(record)
        return header._replace(seq=header.seq - 1).pack() + record[self._end :]
