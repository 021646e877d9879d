"""A request's head that has been parsed, so that its repeats need not be.

A client that steps one stream, or calls one model with one shape, sends the same head each time.
"""

from hmac import compare_digest

import msgspec
from starlette.types import Scope

_HEAD_END = b"\r\n\r\n"  # the parser takes no other
_LONGEST = 2**12  # bytes


class KnownHead(msgspec.Struct, frozen=True):
    text: bytes
    scope: Scope
    body_bytes: int

    @staticmethod
    def opening(read: bytes, scope: Scope) -> KnownHead | None:
        """For the head at the start of `read`, if it is short and declares its body's length."""
        if not read[:1].isalpha():  # the parser skips empty lines before a head
            return None
        end = read.find(_HEAD_END, 0, _LONGEST)
        length = dict(scope["headers"]).get(b"content-length")
        if end < 0 or length is None:
            return None
        return KnownHead(read[: end + len(_HEAD_END)], scope, int(length))

    def begins(self, data: bytes) -> bool:
        """In constant time: a head holds a key, and behind a proxy the next may be another's."""
        return compare_digest(data[: len(self.text)], self.text)
