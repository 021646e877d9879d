"""The contract for cells and their versions, on Redis. `lua/cells.lua` describes the keys."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rnnserve.stores.cells import (
    CellRecord,
    History,
    Inventory,
    VersionKey,
    history_fields,
    history_from_fields,
)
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


def _dumped_history(history: History) -> str:
    return json.dumps(history_fields(history))


def _inventory(reply: list[Any]) -> Inventory:
    record, history, versions, in_use = reply
    return Inventory(
        _parsed(record),
        history_from_fields(json.loads(history)),
        sorted(map(bytes.decode, versions)),
        set(map(bytes.decode, in_use)),
    )


class RedisCells:
    _link: Link

    async def revision(self) -> int:
        return int(await self._link.call("GET", PREFIX + "revision") or 0)

    async def create_cell(self, record: CellRecord) -> bool:
        arguments = "create_cell", record.name, _dumped(record)
        return bool(await self._link.run(GROWING, *arguments, changes=True))

    async def replace_cell(
        self,
        record: CellRecord,
        saved: bytes | None,
        history: History = (),
        *,
        expected: Inventory | None = None,
    ) -> bool:
        upload = secrets.token_hex(16)
        parts = await self._send_parts(upload, saved or b"")
        arguments = [record.name, _dumped(record), _dumped_history(history), upload, str(parts)]
        if expected:
            arguments += _dumped(expected.record), _dumped_history(expected.history)
        outcome: bytes = await self._link.run(NOT_GROWING, "replace_cell", *arguments, changes=True)
        if outcome == b"incomplete":
            raise Problem("store_unavailable", "the store lost a part of the upload: send it again")
        return outcome == b"replaced"

    async def drop_spares(self, versions: Sequence[VersionKey]) -> None:
        await self._link.run(NOT_GROWING, "drop_spares", json.dumps(versions))

    async def read_cell(self, name: str) -> CellRecord | None:
        data = await self._link.call("HGET", _CELLS, name)
        return None if data is None else _parsed(data)

    async def list_cells(self) -> list[CellRecord]:
        return sorted(map(_parsed, await self._link.call("HVALS", _CELLS)))

    async def read_inventory(self, name: str) -> Inventory | None:
        reply = await self._link.run(NOT_GROWING, "read_inventory", name)
        return _inventory(reply) if reply else None

    async def list_inventories(self) -> list[Inventory]:
        replies = await self._link.run(NOT_GROWING, "list_inventories")
        return sorted(map(_inventory, replies), key=lambda inventory: inventory.record.name)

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

    async def are_in_use(self, versions: Sequence[VersionKey]) -> list[bool]:
        found = await self._link.run(NOT_GROWING, "are_in_use", json.dumps(versions))
        return list(map(bool, found))

    async def _send_parts(self, upload: str, data: bytes) -> int:
        """Returns their number. Nobody sees them yet, and they expire if the rest never comes."""
        starts = range(0, len(data), PART)
        try:
            for start in starts:
                await self._link.run(GROWING, "add_part", upload, data[start : start + PART])
        except Problem as problem:
            if problem.code == "storage_full":  # so that the parts do not keep it full
                with suppress(Problem):
                    await self._link.call("DEL", key("saved", upload))
            raise
        return len(starts)
