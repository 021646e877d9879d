"""gzip and deflate, over a whole body."""

import zlib

from rnnserve.http.exchange import Exchange
from rnnserve.support.problems import Problem

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_LARGEST_RATIO = 1032  # deflate's
_COST_OF_BYTE = 1024  # to deflate one, in multiply-adds; inflating takes a tenth
_LARGEST_REPLY = 2**25  # tritonclient refuses to inflate more


async def read_body(exchange: Exchange) -> bytes:
    """The limit on a body's size holds both before and after it is inflated."""
    limit, offload = exchange.service.settings.max_body_bytes, exchange.service.offload
    coding = exchange.headers.get(b"content-encoding", b"identity").lower()
    if coding == b"identity":
        return await exchange.raw_body(limit)
    if coding not in _WINDOW_BITS:
        got = coding.decode("latin-1")
        raise Problem(
            "unsupported_media_type", f"Content-Encoding must be gzip or deflate, got {got!r:.40}"
        )
    body = await exchange.raw_body(limit)
    offload.admit(cost := len(body) * _LARGEST_RATIO * _COST_OF_BYTE // 10)
    return await offload.run(cost, _inflate, body, coding, limit)


async def compressed(exchange: Exchange, body: bytes) -> tuple[bytes, bytes | None]:
    """A reply's body, and its coding if it has one.

    Floats shrink little and slowly. So it takes a request for one coding, as tritonclient makes,
    and not the list that general clients always send.
    """
    coding = exchange.headers.get(b"accept-encoding", b"")
    if coding not in _WINDOW_BITS or len(body) > _LARGEST_REPLY:
        return body, None
    run, bits = exchange.service.offload.run, _WINDOW_BITS[coding]
    return await run(len(body) * _COST_OF_BYTE, zlib.compress, body, 1, bits), coding


def _inflate(body: bytes, coding: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Problem("malformed_body", f"the body is not {coding.decode()}: {error}") from None
    if len(plain) > limit:
        raise Problem("body_too_large", f"the body inflates past the limit of {limit} bytes")
    if not inflater.eof or inflater.unused_data:
        raise Problem("malformed_body", f"the body is not one whole {coding.decode()} stream")
    return plain
