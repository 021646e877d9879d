"""gzip and deflate, over a whole body."""

import io
import zlib
from collections.abc import Sequence

from rnnserve.http.reply import Body
from rnnserve.http.request import HttpRequest
from rnnserve.wire.problems import Problem

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_LARGEST_RATIO = 1032  # deflate's
_COST_TO_DEFLATE = 1024  # one byte, in multiply-adds
_COST_TO_INFLATE = _COST_TO_DEFLATE // 10
_LARGEST_REPLY = 2**25  # tritonclient refuses to inflate more
_PIECE_BYTES = 2**20  # that are inflated at a time


async def read_body(request: HttpRequest) -> bytes:
    """The limit on a body's size holds both before and after it is inflated."""
    limit = request.service.settings.max_body_bytes
    coding = request.headers.get(b"content-encoding", b"identity").lower()
    if coding == b"identity":
        return await request.raw_body(limit)
    if coding not in _WINDOW_BITS:
        got = coding.decode("latin-1")
        raise Problem(
            "unsupported_media_type", f"Content-Encoding must be gzip or deflate, got {got!r:.40}"
        )
    body = await request.raw_body(limit)
    request.service.offload.admit(
        request.caller.name, len(body) * _LARGEST_RATIO * _COST_TO_INFLATE
    )
    try:
        return await _inflate(request, body, coding, limit)
    except zlib.error as error:
        raise Problem("malformed_body", f"the body is not {coding.decode()}: {error}") from None


async def _inflate(request: HttpRequest, body: bytes, coding: bytes, limit: int) -> bytes:
    """In pieces, each of which is charged to the memory budget before the next is made."""
    inflater = zlib.decompressobj(_WINDOW_BITS[coding])
    source = io.BytesIO(body)
    plain = io.BytesIO()
    while not inflater.eof:
        data = inflater.unconsumed_tail or source.read(_PIECE_BYTES)
        cost = min(len(data) * _LARGEST_RATIO, _PIECE_BYTES) * _COST_TO_INFLATE
        piece = await request.service.offload.run(
            request.caller.name, cost, inflater.decompress, data, _PIECE_BYTES
        )
        if not (data or piece):
            break
        if plain.tell() + len(piece) > limit:
            raise Problem("body_too_large", f"the body inflates past the limit of {limit} bytes")
        await request.memory.add(len(piece))
        plain.write(piece)
    if not inflater.eof or inflater.unused_data or source.read(1):
        raise Problem("malformed_body", f"the body is not one whole {coding.decode()} stream")
    return plain.getvalue()


async def compressed(request: HttpRequest, body: Body) -> tuple[Body, bytes | None]:
    """A reply's body, and its coding if it has one.

    Floats shrink little and slowly. So it takes a request for one coding, as tritonclient makes,
    and not the list that general clients always send.
    """
    coding = request.headers.get(b"accept-encoding", b"")
    if coding not in _WINDOW_BITS:
        return body, None
    pieces = body if isinstance(body, list) else [body]
    size = sum(map(len, pieces))
    if size > _LARGEST_REPLY or not request.memory.try_add(2 * size):  # its pieces, and the whole
        return body, None
    cost = size * _COST_TO_DEFLATE
    packed = await request.service.offload.run(request.caller.name, cost, _deflate, pieces, coding)
    return packed, coding


def _deflate(pieces: Sequence[bytes | memoryview], coding: bytes) -> bytes:
    deflater = zlib.compressobj(level=1, wbits=_WINDOW_BITS[coding])
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])
