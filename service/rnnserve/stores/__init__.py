"""Where cells and streams are kept."""

from contextlib import AbstractAsyncContextManager

from rnnserve.problems import Problem
from rnnserve.settings import Settings
from rnnserve.stores import embedded
from rnnserve.stores.base import Store


def open_store(settings: Settings) -> AbstractAsyncContextManager[Store]:
    if settings.store == "embedded":
        return embedded.opened(settings)
    raise Problem("store_unavailable", "the store must be 'embedded'")
