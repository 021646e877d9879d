"""Opens the store in a data directory."""

from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager

from rnnserve.stores.base import Store
from rnnserve.stores.embedded import failures
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.stores.embedded.cells import EmbeddedCells
from rnnserve.stores.embedded.database.stream_file import open_streams
from rnnserve.stores.embedded.folders import Presence, disk_usage, locked, make_folder
from rnnserve.stores.embedded.journal.journal import Journal
from rnnserve.stores.embedded.journal.ring import Ring
from rnnserve.stores.embedded.streams import EmbeddedStreams
from rnnserve.support.settings import Settings


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Store]:
    with ExitStack() as stack:
        with failures.refusing_at_start(settings.data_dir):
            make_folder(settings.data_dir)
            cells = CellFiles(settings.data_dir / "cells")
            file = stack.enter_context(open_streams(settings))
            ring = stack.enter_context(closing(Ring(file.folder)))
        threads = stack.enter_context(ThreadPoolExecutor(thread_name_prefix="rnnserve-store"))
        store = EmbeddedStore(settings, cells, file, Journal(ring), threads)
        try:
            yield store
        finally:
            await store.close()


@contextmanager
def starting_server(settings: Settings, lifetime: ExitStack) -> Iterator[bool]:
    """Says whether other servers use the data directory. Those that start meanwhile wait."""
    with ExitStack() as start:
        with failures.refusing_at_start(settings.data_dir):
            make_folder(settings.data_dir)
            start.enter_context(locked(settings.data_dir))
            presence = lifetime.enter_context(closing(Presence(settings.data_dir / "servers")))
        yield not presence.is_alone()


class EmbeddedStore(EmbeddedStreams, EmbeddedCells):
    async def size(self) -> int:
        return await self._in_thread(lambda: disk_usage(self._settings.data_dir))

    async def expire(self, now: float) -> None:
        try:
            await self._expire_streams(now)
            await self._in_thread(self._tidy_cells)
        finally:
            await self._look_after_journal()
