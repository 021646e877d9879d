"""The contract for streams, on Redis. `lua/streams.lua` describes the keys."""

import time
from collections.abc import Sequence
from typing import Any, cast

from rnnserve.stores import records
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.records import HEADER_SIZE
from rnnserve.stores.redis import seals
from rnnserve.stores.redis.link import Argument, Link
from rnnserve.stores.redis.scripts import DAMAGED_SUFFIX, GROWING, NOT_GROWING, key
from rnnserve.stores.streams import Fate, Opening
from rnnserve.support.resources import shares
from rnnserve.support.settings import Settings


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
        """The store's time: a replica whose own clock ran ahead would expire live streams."""
        return time.monotonic() + self._clock_offset

    async def set_clock(self) -> None:
        """Move it no further than the reply proves it wrong, so that a slow reply does no harm."""
        sent = time.monotonic()
        seconds, microseconds = map(int, await self._link.call("TIME"))
        told = seconds + microseconds / 1e6
        self._clock_offset = min(max(self._clock_offset, told - time.monotonic()), told - sent)

    async def index_owners(self) -> None:
        """Note whose the streams are, in each cell where the first release opened or closed any."""
        for cell in await self._link.run(NOT_GROWING, "clear_stale_owners"):
            after = b""
            while after is not None:
                after = await self._link.run(NOT_GROWING, "index_some_owners", cell, after)

    async def open_stream(self, cell: str, id: str, record: bytes, now: float) -> Opening:
        seal = seals.seal(id, record)
        arguments = "open_stream", cell, id, record, seal, now, *self._stream_limits
        while True:
            outcome = (await self._link.run(GROWING, *arguments, changes=True)).decode()
            if outcome not in ("full", "over_share") or not await self._expire_some(now):
                return cast(Opening, outcome)

    async def read_streams(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        fields = [*ids, *(id + seals.FIELD_SUFFIX for id in ids)]
        while True:  # again, once the damaged ones are removed
            reply: list[bytes | None] = await self._link.call(
                "HMGET", key("records", cell), *fields
            )
            found = reply[: len(ids)]
            suspects = [
                (id, record, seal)
                for id, record, seal in zip(ids, found, reply[len(ids) :], strict=True)
                if record is not None and not seals.matches(id, record, seal)
            ]
            if not suspects or await self._are_sound(cell, suspects):
                return found

    async def commit_streams(
        self, cell: str, ids: Sequence[str], before: Sequence[bytes], after: Sequence[bytes]
    ) -> list[int]:
        headers = [record[:HEADER_SIZE] for record in before]
        columns: list[Argument] = [*ids, *headers, *after, *map(seals.seal, ids, after)]
        conflicts: list[int] = await self._change("commit_streams", cell, *columns)
        return conflicts

    async def close_stream(self, cell: str, id: str, before: bytes) -> bool:
        return bool(await self._change("close_stream", cell, id, before[:HEADER_SIZE]))

    async def list_streams(self, cell: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        found = await self._link.run(NOT_GROWING, "list_streams", cell, after, limit)
        return [(id.decode(), header) for id, header in found if records.has_header(header)]

    async def count_streams(self) -> dict[str, int]:
        found = await self._link.run(NOT_GROWING, "count_streams")
        return {name.decode(): count for name, count in sorted(found)}

    async def fates(self, cell: str, ids: Sequence[str]) -> list[Fate | None]:
        names = [*ids, *(id + DAMAGED_SUFFIX for id in ids)]
        times = await self._link.call("ZMSCORE", key("expired", cell), *names)
        return [
            "damaged" if damaged else "expired" if expired else None
            for expired, damaged in zip(times[: len(ids)], times[len(ids) :], strict=True)
        ]

    async def expire(self, now: float) -> None:
        await self.set_clock()
        while await self._expire_some(now):
            pass

    async def _are_sound(self, cell: str, suspects: list[tuple[str, bytes, bytes | None]]) -> bool:
        """For records that their seals do not vouch for. Those that are damaged are removed."""
        arguments: list[Argument] = []
        for id, record, seal in suspects:
            arguments += id, record[:HEADER_SIZE], int(seals.matches_header(id, record, seal))
        sound, damaged = await self._link.run(
            NOT_GROWING, "examine_streams", cell, self.now(), *arguments
        )
        for id in damaged:
            report_damage(cell, id.decode())
        return bool(sound == len(suspects))

    async def _expire_some(self, now: float) -> bool:
        return bool(await self._link.run(NOT_GROWING, "expire_some", now))

    async def _change(self, operation: str, *arguments: Argument) -> Any:
        return await self._link.run(NOT_GROWING, operation, *arguments, changes=True)
