"""A bound on what parsing takes, since one byte of a body can stand for a list of seventy."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rnnserve.wire.problems import Problem

MOST_BYTES_OF_BYTE = 80  # in MessagePack, where one byte is an empty list or map

_BYTES_OF_MARK = {"{": 200, "[": 80, ",": 48}  # a map, a list, and a value with its copies
_PIECE = 2**20  # bytes that are counted at a time


def json_bytes(body: bytes) -> int:
    """The most that parsing takes. It must be known ahead: orjson crashes if memory runs out."""
    text = np.frombuffer(body, np.uint8)
    total = 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        for mark, size in _BYTES_OF_MARK.items():
            total += size * int(np.count_nonzero(piece == ord(mark)))
    return total


def too_many_values(setting: str) -> Problem:
    return Problem(
        "limit_exceeded",
        f"the message holds too many lists and values to parse ({setting}): send tensors as bytes",
    )


def parse_within[Parsed](max_bytes: int | None, parse: Callable[[], Parsed]) -> Parsed | None:
    """For a process that has nothing else to do. None, if it would take more than `max_bytes`."""
    gc.disable()  # a message has no cycles, and looking for them takes a quarter of the time
    try:
        with _capped(max_bytes):
            return parse()
    except MemoryError:
        return None
    finally:
        gc.enable()


@contextmanager
def _capped(more_bytes: int | None) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if more_bytes is not None and sys.platform == "linux":  # no other system enforces it
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        cap = data_pages * resource.getpagesize() + more_bytes
        if soft != resource.RLIM_INFINITY:
            cap = min(cap, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
