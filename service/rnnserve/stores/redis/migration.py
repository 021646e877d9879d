"""Moves the streams that the first release stored. `lua/format_1.lua` describes its keys.

Each moves atomically, so any number of replicas may do this at once, or die on the way.
"""

import logging

from rnnserve.stores import format_1
from rnnserve.stores.addresses import UNKNOWN_HOLDER
from rnnserve.stores.checksums import report_damage
from rnnserve.stores.redis.link import Argument, Link
from rnnserve.stores.redis.scripts import NOT_GROWING, PREFIX, key
from rnnserve.stores.redis.streams import record_arguments

log = logging.getLogger(__name__)

_PAGE = 128


async def migrate(link: Link) -> None:
    for name in await link.call("ZRANGE", PREFIX + "chores", 0, -1):
        cell = name.decode()
        log.info("moving the streams of cell %r to this release's format", cell)
        while ids := await link.call("ZRANGE", key("ids", cell), 0, _PAGE - 1):
            await _move(link, cell, ids)
        while await link.run(NOT_GROWING, "move_old_expired", cell, UNKNOWN_HOLDER):
            pass


async def _move(link: Link, cell: str, ids: list[bytes]) -> None:
    arguments: list[Argument] = []
    for id, data in zip(ids, await link.call("HMGET", key("records", cell), *ids), strict=True):
        stream = format_1.migrated(id.decode(), data or b"")
        if data and stream is None:
            report_damage(cell, id.decode())
        arguments += id, data or b""
        arguments += record_arguments(*stream) if stream else [""] * 4
    await link.run(NOT_GROWING, "move_old_streams", cell, *arguments)
