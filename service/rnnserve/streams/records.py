"""A stream as the store keeps it: a header, its state, and a memo of its latest step.

The memo answers a repeat of that step. It is the step's output if that is smaller than the state,
and otherwise the earlier state, from which the output is computed again. So a record stays small
however long the chunks are.
"""

import json
import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rnnserve.wire.tensors import Array

FORMAT = 1

_PROGRESS = struct.Struct("<QQd")  # seq, the digest of the latest input, deadline
# Then ttl, version, epoch as JSON, owner and origin.
_HEADER = struct.Struct(_PROGRESS.format + "d32s68s64sI")
HEADER_SIZE = _HEADER.size

# What every step looks at: the header without the epoch and the origin.
peek = struct.Struct(_PROGRESS.format + "d32s68x64s").unpack_from


@lru_cache(maxsize=1024)
def owner_field(name: str) -> bytes:
    """As `peek` gives it."""
    return name.encode().ljust(64, b"\0")


class Header(NamedTuple):
    seq: int
    deadline: float  # seconds since 1970
    ttl: float
    version: str
    epoch: int | str
    owner: str
    origin: int = 0  # the digest of the open, which tells a repeat from another request

    def has_epoch(self, epoch: int | str) -> bool:
        """1 and "1" are the same, since a URL cannot tell them apart."""
        return epoch == self.epoch or str(epoch) == str(self.epoch)

    def pack(self) -> bytes:
        texts = map(str.encode, (self.version, json.dumps(self.epoch), self.owner))
        return _HEADER.pack(self.seq, 0, self.deadline, self.ttl, *texts, self.origin)


def header(record: bytes) -> Header:
    seq, _, deadline, ttl, *texts, origin = _HEADER.unpack_from(record)
    version, epoch, owner = (text.rstrip(b"\0").decode() for text in texts)
    return Header(seq, deadline, ttl, version, json.loads(epoch), owner, origin)


def deadline(record: bytes) -> float:
    return float(_PROGRESS.unpack_from(record)[2])


def renewed(record: bytes, idle_from: float) -> bytes:
    seq, digest, _, ttl, *_ = peek(record)
    return _PROGRESS.pack(seq, digest, idle_from + ttl) + record[_PROGRESS.size :]


# The first bytes of a record after a step, from its seq, digest and deadline.
progress = _PROGRESS.pack


def split_rows(array: Array) -> list[bytes]:
    """The bytes of each entry along the first axis."""
    if len(array) == 1 or not array.size:
        return [array.tobytes()] * len(array)
    rows: list[bytes] = array.ravel().view(f"V{array.nbytes // len(array)}").tolist()
    return rows


class RecordLayout:
    """One version's records. A state is c, if there is one, and then h, for each layer in turn."""

    def __init__(self, layers: int, h_width: int, c_width: int, output_bytes: int) -> None:
        self.shapes = {"h": (layers, h_width)} | ({"c": (layers, c_width)} if c_width else {})
        self._layers, self._c_width, self._width = layers, c_width, c_width + h_width
        self._size = 4 * layers * self._width
        self._end = HEADER_SIZE + self._size
        self._output_bytes = output_bytes  # of one step

    def states(self, records: list[bytes]) -> list[bytes]:
        where = slice(HEADER_SIZE, self._end)
        return [record[where] for record in records]

    def unpack(self, states: list[bytes]) -> tuple[Array, Array | None]:
        """h and c as (layers, rows, width)."""
        shape = len(states), self._layers, self._width
        both = np.ndarray(shape, np.float32, b"".join(states)).swapaxes(0, 1)
        h = both[..., self._c_width :].copy()
        return h, both[..., : self._c_width].copy() if self._c_width else None

    @staticmethod
    def join(h: Array, c: Array | None) -> Array:
        """States side by side, with their bytes in order within each row."""
        return h if c is None else np.concatenate((c, h), -1)

    def after_step(
        self, record: bytes, progress: bytes, earlier: bytes, state: bytes, output: bytes
    ) -> bytes:
        # Without output layers, the output ends with the top layer's h, as the state does.
        memo = output.removesuffix(state[-self._output_bytes :])
        if len(memo) >= self._size:
            memo = earlier
        return b"".join((progress, record[_PROGRESS.size : HEADER_SIZE], state, memo))

    def latest_output(self, record: bytes, steps: int) -> bytes | None:
        """None where it has to be computed again, from `rewound`."""
        if len(memo := record[self._end :]) == self._size:
            return None
        missing = steps * self._output_bytes - len(memo)
        return memo + record[self._end - missing : self._end]

    def rewound(self, record: bytes) -> bytes:
        return record[:HEADER_SIZE] + record[self._end :]
