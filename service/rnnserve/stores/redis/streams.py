"""The contract for streams, on Redis. `lua/streams.lua` describes the keys."""

import time
from collections.abc import Sequence
from typing import Any, cast

from rnnserve.stores.checksums import report_damage, sealed, unsealed
from rnnserve.stores.records import Header, Record
from rnnserve.stores.redis.link import Argument, Link
from rnnserve.stores.redis.scripts import DAMAGED, GROWING, NOT_GROWING, key
from rnnserve.stores.streams import Commit, Fate, Opening, Replacing
from rnnserve.support.resources import shares
from rnnserve.support.settings import Settings


def record_arguments(address: str, record: Record) -> list[Argument]:
    """Those of the script's `add_stream`, for a record that has no log."""
    (checkpoint,) = record.pieces
    version = Header.unpack(record.header).version
    return [address, version, sealed(address.encode(), record.header), checkpoint]


class RedisStreams:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        # How many streams there may be; how many of them are a key's share; and how many there
        # may be when a key that has its share opens another.
        limit = settings.max_streams
        keys = settings.key_count()
        self._stream_limits = limit, limit // keys, shares.ceiling(limit, keys, wanted=limit)
        self._clock_offset = time.time() - time.monotonic()

    def now(self) -> float:
        """The store's time: a replica whose own clock ran ahead would expire streams early."""
        return time.monotonic() + self._clock_offset

    async def set_clock(self) -> None:
        """Move it no further than the reply proves it wrong, so that a slow reply does no harm."""
        sent = time.monotonic()
        seconds, microseconds = map(int, await self._link.call("TIME"))
        told = seconds + microseconds / 1e6
        self._clock_offset = min(max(self._clock_offset, told - time.monotonic()), told - sent)

    async def open_stream(self, cell: str, address: str, record: Record, now: float) -> Opening:
        arguments = cell, *record_arguments(address, record), now, *self._stream_limits
        while True:
            outcome = await self._link.run(GROWING, "open_stream", *arguments, changes=True)
            if outcome not in (b"full", b"over_share") or not await self._expire_some(now):
                return cast(Opening, outcome.decode())

    async def read_headers(self, cell: str, addresses: Sequence[str]) -> list[bytes | None]:
        values = await self._link.call("HMGET", key("heads", cell), *addresses)
        headers = []
        for address, value in zip(addresses, values, strict=True):
            header = None if value is None else unsealed(address.encode(), value)
            if value is not None and header is None:
                await self._remove_damaged(cell, address, value)
            headers.append(header)
        return headers

    async def read_streams(self, cell: str, addresses: Sequence[str]) -> list[Record | None]:
        replies = await self._link.run(NOT_GROWING, "read_streams", cell, *addresses)
        found = []
        for address, reply in zip(addresses, replies, strict=True):
            record = _intact_record(address, *reply) if reply else None
            if reply and record is None:
                await self._remove_damaged(cell, address, reply[0])
            found.append(record)
        return found

    async def commit_streams(self, cell: str, commit: Commit) -> list[int]:
        after = map(sealed, map(str.encode, commit.addresses), commit.after, strict=True)
        columns: list[Argument] = [*commit.addresses, *commit.before, *after, *commit.pieces]
        conflicts: list[int] = await self._change("commit_streams", cell, *columns)
        return conflicts

    async def replace_stream(
        self, cell: str, address: str, before: bytes, record: Record
    ) -> Replacing:
        arguments = cell, *record_arguments(address, record), before
        return cast(Replacing, (await self._change("replace_stream", *arguments)).decode())

    async def close_stream(self, cell: str, address: str, before: bytes) -> bool:
        return bool(await self._change("close_stream", cell, address, before))

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        while True:  # again, past a page of damaged ones
            found = await self._link.run(NOT_GROWING, "list_streams", cell, after, limit)
            headers = [(address.decode(), unsealed(address, value)) for address, value in found]
            intact = [(address, header) for address, header in headers if header]
            if intact or not found:
                return intact
            after = headers[-1][0]

    async def count_streams(self) -> dict[str, int]:
        found = await self._link.run(NOT_GROWING, "count_streams")
        return {name.decode(): count for name, count in sorted(found)}

    async def fates(self, cell: str, addresses: Sequence[str]) -> list[Fate | None]:
        names = [*addresses, *(DAMAGED + address for address in addresses)]
        times = await self._link.call("ZMSCORE", key("gone", cell), *names)
        count = len(addresses)
        return [
            "damaged" if damaged else "expired" if expired else None
            for expired, damaged in zip(times[:count], times[count:], strict=True)
        ]

    async def expire(self, now: float) -> None:
        await self.set_clock()
        while await self._expire_some(now):
            pass

    async def _remove_damaged(self, cell: str, address: str, value: bytes) -> None:
        if await self._link.run(NOT_GROWING, "remove_damaged", cell, address, value, self.now()):
            report_damage(cell, address)

    async def _expire_some(self, now: float) -> bool:
        return bool(await self._link.run(NOT_GROWING, "expire_some", now))

    async def _change(self, operation: str, *arguments: Argument) -> Any:
        return await self._link.run(NOT_GROWING, operation, *arguments, changes=True)


def _intact_record(address: str, value: bytes, *pieces: bytes | None) -> Record | None:
    header = unsealed(address.encode(), value)
    if header is None:
        return None
    record = Record(header, [piece or b"" for piece in pieces])
    return record if record.is_intact() else None
