"""The store's contract, on Redis or Valkey.

A worker remembers nothing of it but the time, so what one has changed, all see at once.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from rnnserve.stores.base import Store
from rnnserve.stores.redis.cells import RedisCells
from rnnserve.stores.redis.checks import check, read_info
from rnnserve.stores.redis.link import Link
from rnnserve.stores.redis.migration import migrate
from rnnserve.stores.redis.streams import RedisStreams
from rnnserve.support.settings import Settings


class RedisStore(RedisCells, RedisStreams):
    async def size(self) -> int | None:
        used = (await read_info(self._link)).get("used_memory")
        return None if used is None else int(used)


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Store]:
    async with aclosing(Link(settings.store, settings.store_timeout)) as link:
        store = RedisStore(link, settings)
        await store.set_clock()
        await check(link, allow_lossy=settings.allow_lossy_store)
        await migrate(link)
        yield store
