"""A stream as the store keeps it: a header, its state, and its state before the latest step.

A repeat of the latest step is computed again from the earlier state, which gives the same bits.
So a record has one size however long the chunks are, and a batch of them is one array.
"""

import json
import struct
from typing import Any, NamedTuple

import numpy as np

from rnnserve.wire.tensors import Array

FORMAT = 1

_FIELDS = {
    "seq": "Q",
    "digest": "Q",  # of the latest step's input
    "deadline": "d",  # seconds since 1970
    "version": "32s",
    "ttl": "d",
    "epoch": "72s",  # JSON, since it is a number or a text
    "owner": "64s",
}
_HEADER = struct.Struct("<" + "".join(_FIELDS.values()))
HEADER_SIZE = _HEADER.size

# What every step looks at: seq, digest, deadline and version.
peek = struct.Struct("<" + "".join(list(_FIELDS.values())[:4])).unpack_from


class Header(NamedTuple):
    seq: int
    deadline: float
    version: str
    ttl: float
    epoch: int | str
    owner: str

    def pack(self) -> bytes:
        version, epoch, owner = map(str.encode, (self.version, json.dumps(self.epoch), self.owner))
        return _HEADER.pack(self.seq, 0, self.deadline, version, self.ttl, epoch, owner)


def header(record: bytes) -> Header:
    seq, _, deadline, version, ttl, epoch, owner = _HEADER.unpack_from(record)
    version, epoch, owner = (text.rstrip(b"\0").decode() for text in (version, epoch, owner))
    return Header(seq, deadline, version, ttl, json.loads(epoch), owner)


def new(header: Header, state: bytes) -> bytes:
    return header.pack() + state + state


def state(record: bytes) -> bytes:
    return record[HEADER_SIZE : (len(record) + HEADER_SIZE) // 2]


def rewound(record: bytes) -> bytes:
    """The record with the state that it had before its latest step."""
    return record[:HEADER_SIZE] + 2 * record[(len(record) + HEADER_SIZE) // 2 :]


def split_rows(array: Array) -> list[bytes]:
    """The bytes of each entry along the first axis."""
    if not array.size:
        return [b""] * len(array)
    flat = np.ascontiguousarray(array).reshape(-1)
    rows: list[bytes] = flat.view(f"V{array.nbytes // len(array)}").tolist()
    return rows


class StateLayout:
    """Where one cell's states lie in a record. Without c, its width is 0."""

    def __init__(self, layers: int, h_width: int, c_width: int) -> None:
        self.shapes = {"h": (layers, h_width)} | ({"c": (layers, c_width)} if c_width else {})
        fields: list[Any] = [(n, f"V{f[:-1]}" if "s" in f else f"<{f}") for n, f in _FIELDS.items()]
        fields += [(name, "<f4", shape) for name, shape in self.shapes.items()]
        self._size = 4 * layers * (h_width + c_width)
        self._dtype = np.dtype([*fields, ("earlier", f"V{self._size}")])

    def table(self, records: list[bytes]) -> Array:
        """A writable copy, with a row per record and the fields of the header, h and c."""
        return np.frombuffer(bytearray().join(records), self._dtype)

    def advance(
        self, table: Array, h_n: Array, c_n: Array | None, digests: list[int], now: float
    ) -> list[bytes]:
        """The records after a step. The states are (layers, rows, width)."""
        raw = table.view(np.uint8).reshape(len(table), -1)
        raw[:, -self._size :] = raw[:, HEADER_SIZE : -self._size]
        table["h"] = h_n.swapaxes(0, 1)
        if c_n is not None:
            table["c"] = c_n.swapaxes(0, 1)
        table["seq"] += 1
        table["digest"] = digests
        table["deadline"] = table["ttl"] + now
        return split_rows(raw)
