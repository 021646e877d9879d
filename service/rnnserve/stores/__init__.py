"""Where cells and streams are kept."""

from contextlib import AbstractAsyncContextManager

from rnnserve.stores import embedded, redis
from rnnserve.stores.base import Store
from rnnserve.support.settings import Settings


def open_store(settings: Settings) -> AbstractAsyncContextManager[Store]:
    return embedded.opened(settings) if settings.store == "embedded" else redis.opened(settings)
