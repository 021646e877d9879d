"""Parsing and encoding messages of any size, within the budget and without stalling the loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import Any

from rnnserve.support.resources import parsing_cap
from rnnserve.support.resources.offload import COST_OF_VALUE, Offload
from rnnserve.support.resources.requester import Requester
from rnnserve.wire import bulk, encodings
from rnnserve.wire.encodings import MSGPACK, Encoding, Piece
from rnnserve.wire.tensors import values_in

# The parsers and encoders hold the GIL. Each of these takes them a millisecond or two.
LOOP_BODY_BYTES = 2**19
_LOOP_VALUES = 2**16
# JSON up to a quarter of that is dealt with at once, and more lets other requests go first.
_QUICK_JSON_BYTES = LOOP_BODY_BYTES // 4
_QUICK_JSON_VALUES = _LOOP_VALUES // 4
# The same two limits for MessagePack besides its tensors' bytes, where a list takes only a byte.
_LOOP_MSGPACK_BYTES = LOOP_BODY_BYTES // 4
_QUICK_MSGPACK_BYTES = _QUICK_JSON_BYTES // 4
TINY_BYTES = 2**12  # which are quick whatever they hold
_QUICK_SECONDS = 0.0005

_SHORT_PIECE_BYTES = 2**16
_COPIES_OF_BODY = 4  # on its way to another process, and as tensors on their way back


class Messages:
    def __init__(self, offload: Offload, max_request_bytes: int | None) -> None:
        self._offload = offload
        self._max_request_bytes = max_request_bytes
        self._slow_senders: set[str] = set()  # keys whose latest message took long to parse

    async def parse[Parsed](
        self,
        requester: Requester,
        parser: Callable[..., Parsed],
        encoding: Encoding,
        body: bytes,
        *args: Any,
    ) -> Parsed:
        """`parser(encoding, body, *args)`, all of which must be picklable."""
        size = len(body)
        if size <= TINY_BYTES:
            return parser(encoding, body, *args)
        is_bulk = encoding is MSGPACK and bulk.is_mostly_bytes(body, _QUICK_MSGPACK_BYTES)
        if encoding is MSGPACK:
            is_quick = is_bulk and size <= LOOP_BODY_BYTES
        else:
            is_quick = size <= _QUICK_JSON_BYTES
        owner = requester.caller.name
        if is_quick:
            parse = partial(parser, encoding, body, *args)
            if owner in self._slow_senders:
                return await self._offload.between_polls(owner, self._timed, owner, parse)
            return self._timed(owner, parse)

        self._offload.admit(owner)
        if is_bulk:
            await requester.memory.add(size)
            cost = size * COST_OF_VALUE // 4
            return await self._offload.run(owner, cost, parser, encoding, body, *args)
        if size <= (_LOOP_MSGPACK_BYTES if encoding is MSGPACK else LOOP_BODY_BYTES):
            return await self._offload.between_polls(owner, parser, encoding, body, *args)
        parse = partial(parser, encoding, bytes(body), *args)
        return await self._parse_in_process(requester, encoding, body, parse)

    def _timed[Parsed](self, owner: str, parse: Callable[[], Parsed]) -> Parsed:
        """A size does not tell all: empty lists take many times as long as numbers do."""
        start = perf_counter()
        try:
            return parse()
        finally:
            if perf_counter() - start > _QUICK_SECONDS:
                self._slow_senders.add(owner)
            else:
                self._slow_senders.discard(owner)

    async def _parse_in_process[Parsed](
        self, requester: Requester, encoding: Encoding, body: bytes, parse: Callable[[], Parsed]
    ) -> Parsed:
        owner = requester.caller.name
        memory = requester.memory
        await memory.add(_COPIES_OF_BODY * len(body))
        allowed = memory.most_to_add
        setting = "max_memory_bytes"
        if self._max_request_bytes is not None and self._max_request_bytes < allowed:
            allowed = self._max_request_bytes
            setting = "max_request_bytes"

        if encoding is MSGPACK:  # whose lists cannot be counted without parsing it
            needed = min(allowed, parsing_cap.MOST_BYTES_OF_BYTE * len(body))
            cap = needed
        else:
            needed = await self._offload.run(owner, 8 * len(body), parsing_cap.json_bytes, body)
            cap = None
        if needed > allowed:
            raise parsing_cap.too_many_values(setting)

        await memory.add(needed)
        try:
            job = partial(parsing_cap.parse_within, cap, parse)
            parsed = await self._offload.in_process(owner, job)
        finally:
            memory.give_back(needed)
        if parsed is None:
            raise parsing_cap.too_many_values(setting)
        return parsed

    async def encode(
        self, requester: Requester, encoding: Encoding, message: Mapping[str, Any]
    ) -> bytes:
        """In one piece, as a WebSocket needs it."""
        pieces = await self.encode_in_pieces(requester, encoding, message)
        if isinstance(pieces, bytes):
            return pieces
        cost = sum(map(len, pieces)) * COST_OF_VALUE // 4
        return await self._offload.run(requester.caller.name, cost, b"".join, pieces)

    async def encode_in_pieces(
        self, requester: Requester, encoding: Encoding, message: Mapping[str, Any]
    ) -> bytes | list[Piece]:
        """Whoever made a large message has reserved the memory that this takes.

        The pieces may be views of its tensors, which must not change until they have been sent.
        """
        values = values_in(message.values())
        if values <= (_LOOP_VALUES if encoding is MSGPACK else _QUICK_JSON_VALUES):
            return encoding.encode(message)
        owner = requester.caller.name
        if encoding is MSGPACK:  # which copies only the tensors that are not contiguous
            pieces = encodings.msgpack_pieces(message, _LOOP_VALUES)
            return await self._offload.run(owner, values * COST_OF_VALUE, join_short, pieces)
        texts = encodings.json_pieces(message, _QUICK_JSON_VALUES)
        encoded: list[Piece] = []
        while await self._offload.between_polls(owner, _encode_some, texts, encoded):
            pass
        return encoded


def join_short(pieces: Iterable[Piece]) -> list[Piece]:
    """Joins the short pieces that are neighbours, since each piece is sent by itself."""
    joined: list[Piece] = []
    for is_short, group in groupby(pieces, lambda piece: len(piece) <= _SHORT_PIECE_BYTES):
        neighbours = list(group)
        joined.extend([b"".join(neighbours)] if is_short else neighbours)
    return joined


def _encode_some(texts: Iterator[bytes], encoded: list[Piece]) -> bool:
    """Adds one piece. Says whether there may be more."""
    taken = []
    size = 0
    for text in texts:
        taken.append(text)
        size += len(text)
        if size > LOOP_BODY_BYTES:
            break
    encoded.append(b"".join(taken))
    return size > LOOP_BODY_BYTES
