"""A bound on what parsing takes, since one byte of a body can stand for a list of seventy."""

import gc
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from rnnserve.support.problems import Problem
from rnnserve.wire.encodings import JSON, Encoding

Result = TypeVar("Result")

_BYTES_OF_MARK = {b"{": 200, b"[": 80, b",": 48}  # a map, a list, and a value with its copies


def parse_within(
    max_bytes: int, parser: Callable[..., Result], encoding: Encoding, body: bytes, *args: Any
) -> Result:
    """For a process that has nothing else to do."""
    gc.disable()  # a message has no cycles, and looking for them takes a quarter of the time
    try:
        if encoding.media_type != JSON.media_type:
            with suppress(MemoryError), _capped(max_bytes):  # MessagePack's marks cannot be counted
                return parser(encoding, body, *args)
        elif _json_fits(body, max_bytes):  # orjson does not stop when memory runs out
            return parser(encoding, body, *args)
    finally:
        gc.enable()
    raise Problem(
        "limit_exceeded",
        "the message holds too many lists and values to parse (max_request_bytes): "
        "send tensors as bytes",
    )


def _json_fits(body: bytes, max_bytes: int) -> bool:
    if len(body) * max(_BYTES_OF_MARK.values()) <= max_bytes:  # counting takes half a parse's time
        return True
    return sum(size * body.count(mark) for mark, size in _BYTES_OF_MARK.items()) <= max_bytes


@contextmanager
def _capped(more_bytes: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux":  # no other system enforces it
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        cap = pages * resource.getpagesize() + more_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (cap if soft < 0 else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
