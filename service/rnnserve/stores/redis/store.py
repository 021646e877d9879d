"""The store's contract, on Redis or Valkey. `operations.lua` describes the keys.

A worker remembers nothing of it but the time, so what one has changed, all see at once.
"""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache
from importlib.resources import files
from typing import Any, cast

from rnnserve.stores import records
from rnnserve.stores.base import (
    REMEMBER_DAMAGED,
    REMEMBER_EXPIRED,
    CellRecord,
    Fate,
    Opening,
    Store,
)
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.records import HEADER_SIZE
from rnnserve.stores.redis import seals
from rnnserve.stores.redis.checks import check
from rnnserve.stores.redis.link import Argument, Link, Script
from rnnserve.support.resources import shares
from rnnserve.support.settings import MIB, Settings
from rnnserve.wire.problems import Problem

FORMAT = 1
PREFIX = f"rnnserve:{FORMAT}.{records.FORMAT}:"
PART = MIB  # of a saved cell. Steps pass between parts, and a value cannot exceed 512 MiB.

_CELLS = PREFIX + "cells"
_DAMAGED_SUFFIX = " damaged"  # after an id, among those that are remembered as expired


def _script(flags: str) -> Script:
    constants = {
        "PREFIX": PREFIX,
        "HEADER_SIZE": HEADER_SIZE,
        "REMEMBER_EXPIRED": REMEMBER_EXPIRED,
        "REMEMBER_DAMAGED": REMEMBER_DAMAGED,
        "SEAL": seals.FIELD_SUFFIX,
        "DAMAGED": _DAMAGED_SUFFIX,
    }
    head = "".join(f"local {name} = {value!r}\n" for name, value in constants.items())
    body = files(__package__).joinpath("operations.lua").read_text("utf-8")
    return Script(f"#!lua {flags}\n{head}{body}")


# A full store refuses what would grow it. Live streams step on, and room can be made.
_GROWING = _script("")
_NOT_GROWING = _script("flags=allow-oom")


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Store]:
    async with aclosing(Link(settings.store, settings.store_timeout)) as link:
        store = RedisStore(link, settings)
        await store.set_clock()
        await check(link, allow_lossy=settings.allow_lossy_store)
        await store.index_owners()
        yield store


def _key(kind: str, name: str) -> str:
    return f"{PREFIX}{kind}:{name}"


def _dumped(record: CellRecord) -> str:
    return json.dumps(record.fields())


@lru_cache(maxsize=1024)
def _parsed(data: bytes) -> CellRecord:
    return CellRecord.from_fields(json.loads(data))


class RedisStore:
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
        for cell in await self._link.run(_NOT_GROWING, "clear_stale_owners"):
            after = b""
            while after is not None:
                after = await self._link.run(_NOT_GROWING, "index_some_owners", cell, after)

    async def revision(self) -> int:
        return int(await self._link.call("GET", PREFIX + "revision") or 0)

    async def create_cell(self, record: CellRecord) -> bool:
        arguments = "create_cell", record.name, _dumped(record)
        return bool(await self._link.run(_GROWING, *arguments, changes=True))

    async def replace_cell(
        self, record: CellRecord, saved: bytes | None, *, same_descriptor: bool = False
    ) -> bool:
        upload, data = secrets.token_hex(16), saved or b""
        starts = range(0, len(data), PART)
        for start in starts:  # nobody sees them yet, and they expire if the rest never comes
            await self._link.run(_GROWING, "add_part", upload, data[start : start + PART])
        arguments = record.name, _dumped(record), int(same_descriptor), upload, len(starts)
        outcome: bytes = await self._change("replace_cell", *arguments)
        if outcome == b"incomplete":
            raise Problem("store_unavailable", "the store lost a part of the upload: send it again")
        return outcome == b"replaced"

    async def read_cell(self, name: str) -> CellRecord | None:
        data = await self._link.call("HGET", _CELLS, name)
        return None if data is None else _parsed(data)

    async def list_cells(self) -> list[CellRecord]:
        return sorted(map(_parsed, await self._link.call("HVALS", _CELLS)))

    async def delete_cell(self, name: str) -> bool:
        return bool(await self._change("delete_cell", name))

    async def read_version(self, name: str, version: str) -> bytes | None:
        tried = None  # another upload of the same version may replace the one being read
        while (upload := await self._link.call("HGET", _key("versions", name), version)) != tried:
            if upload is None:
                break
            tried, key = upload, _key("saved", upload.decode())
            count = await self._link.call("LLEN", key)
            parts = [await self._link.call("LINDEX", key, i) for i in range(count)]
            if parts and all(parts):
                return await asyncio.to_thread(b"".join, parts)
        return None

    async def list_versions(self, name: str) -> list[str]:
        return sorted(map(bytes.decode, await self._link.call("HKEYS", _key("versions", name))))

    async def list_all_versions(self) -> dict[str, list[str]]:
        found = await self._link.run(_NOT_GROWING, "list_all_versions")
        return {name.decode(): sorted(map(bytes.decode, versions)) for name, versions in found}

    async def open_stream(self, cell: str, id: str, record: bytes, now: float) -> Opening:
        seal = seals.seal(id, record)
        arguments = "open_stream", cell, id, record, seal, now, *self._stream_limits
        while True:
            outcome = (await self._link.run(_GROWING, *arguments, changes=True)).decode()
            if outcome not in ("full", "over_share") or not await self._expire_some(now):
                return cast(Opening, outcome)

    async def read_streams(self, cell: str, ids: Sequence[str]) -> list[bytes | None]:
        fields = [*ids, *(id + seals.FIELD_SUFFIX for id in ids)]
        while True:  # again, once the damaged ones are removed
            reply: list[bytes | None] = await self._link.call(
                "HMGET", _key("records", cell), *fields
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
        found = await self._link.run(_NOT_GROWING, "list_streams", cell, after, limit)
        return [(id.decode(), header) for id, header in found if records.has_header(header)]

    async def count_streams(self) -> dict[str, int]:
        found = await self._link.run(_NOT_GROWING, "count_streams")
        return {name.decode(): count for name, count in sorted(found)}

    async def fates(self, cell: str, ids: Sequence[str]) -> list[Fate | None]:
        names = [*ids, *(id + _DAMAGED_SUFFIX for id in ids)]
        times = await self._link.call("ZMSCORE", _key("expired", cell), *names)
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
            _NOT_GROWING, "examine_streams", cell, self.now(), *arguments
        )
        for id in damaged:
            report_damage(cell, id.decode())
        return bool(sound == len(suspects))

    async def _expire_some(self, now: float) -> bool:
        return bool(await self._link.run(_NOT_GROWING, "expire_some", now))

    async def _change(self, operation: str, *arguments: Argument) -> Any:
        return await self._link.run(_NOT_GROWING, operation, *arguments, changes=True)
