"""The contract for cells and their versions, on Redis. `lua/cells.lua` describes the keys."""

import asyncio
import json
import secrets
from functools import lru_cache

from rnnserve.stores.cells import CellRecord
from rnnserve.stores.redis.link import Link
from rnnserve.stores.redis.scripts import GROWING, NOT_GROWING, PREFIX, key
from rnnserve.support.settings import MIB
from rnnserve.wire.problems import Problem

PART = MIB  # of a saved cell. Steps pass between parts, and a value cannot exceed 512 MiB.

_CELLS = PREFIX + "cells"


def _dumped(record: CellRecord) -> str:
    return json.dumps(record.fields())


@lru_cache(maxsize=1024)
def _parsed(data: bytes) -> CellRecord:
    return CellRecord.from_fields(json.loads(data))


class RedisCells:
    _link: Link

    async def revision(self) -> int:
        return int(await self._link.call("GET", PREFIX + "revision") or 0)

    async def create_cell(self, record: CellRecord) -> bool:
        arguments = "create_cell", record.name, _dumped(record)
        return bool(await self._link.run(GROWING, *arguments, changes=True))

    async def replace_cell(
        self, record: CellRecord, saved: bytes | None, *, same_descriptor: bool = False
    ) -> bool:
        upload, data = secrets.token_hex(16), saved or b""
        starts = range(0, len(data), PART)
        for start in starts:  # nobody sees them yet, and they expire if the rest never comes
            await self._link.run(GROWING, "add_part", upload, data[start : start + PART])
        arguments = record.name, _dumped(record), int(same_descriptor), upload, len(starts)
        outcome: bytes = await self._link.run(NOT_GROWING, "replace_cell", *arguments, changes=True)
        if outcome == b"incomplete":
            raise Problem("store_unavailable", "the store lost a part of the upload: send it again")
        return outcome == b"replaced"

    async def read_cell(self, name: str) -> CellRecord | None:
        data = await self._link.call("HGET", _CELLS, name)
        return None if data is None else _parsed(data)

    async def list_cells(self) -> list[CellRecord]:
        return sorted(map(_parsed, await self._link.call("HVALS", _CELLS)))

    async def delete_cell(self, name: str) -> bool:
        return bool(await self._link.run(NOT_GROWING, "delete_cell", name, changes=True))

    async def read_version(self, name: str, version: str) -> bytes | None:
        tried = None  # another upload of the same version may replace the one being read
        while (upload := await self._link.call("HGET", key("versions", name), version)) != tried:
            if upload is None:
                break
            tried = upload
            saved = key("saved", upload.decode())
            count = await self._link.call("LLEN", saved)
            parts = [await self._link.call("LINDEX", saved, i) for i in range(count)]
            if parts and all(parts):
                return await asyncio.to_thread(b"".join, parts)
        return None

    async def list_versions(self, name: str) -> list[str]:
        return sorted(map(bytes.decode, await self._link.call("HKEYS", key("versions", name))))

    async def list_all_versions(self) -> dict[str, list[str]]:
        found = await self._link.run(NOT_GROWING, "list_all_versions")
        return {name.decode(): sorted(map(bytes.decode, versions)) for name, versions in found}
