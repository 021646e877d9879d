"""What the two halves of the embedded store share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from rnnserve.stores.embedded import failures
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.stores.embedded.database.stream_file import StreamFile
from rnnserve.support.settings import Settings

# Between a long job's transactions. LMDB's lock is not fair: retaken at once, it starves the steps.
PAUSE = 0.001  # seconds; uvloop's timers know no less


class EmbeddedPart:
    def __init__(
        self, settings: Settings, cells: CellFiles, file: StreamFile, threads: ThreadPoolExecutor
    ) -> None:
        self._settings = settings
        self._refusing = partial(failures.refusing, settings.data_dir)
        self._cells = cells
        self._file = file
        self._tables = file.tables
        self._threads = threads

    async def _in_thread[Result](self, job: Callable[[], Result]) -> Result:
        with self._refusing():
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
