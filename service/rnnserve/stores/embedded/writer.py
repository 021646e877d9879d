"""Changes the database in groups, so that the changes that arrive during a flush share the next.

It holds the journal meanwhile, so no step comes between what a change reads and what it writes.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rnnserve.stores.embedded.database.tables import CHUNK, Tables, Txn
from rnnserve.stores.embedded.journal.journal import Journal


class _Change(NamedTuple):
    apply: Callable[[Txn], Any]  # may be called again, after its transaction was abandoned
    outcome: asyncio.Future[Any]


class Writer:
    def __init__(self, tables: Tables, journal: Journal) -> None:
        self._tables = tables
        self._journal = journal
        self._waiting: deque[_Change] = deque()
        self._thread = ThreadPoolExecutor(1, "rnnserve-writer")
        self._task: asyncio.Task[None] | None = None

    async def write[Result](self, apply: Callable[[Txn], Result]) -> Result:
        """Return once the change has lasted."""
        outcome: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Change(apply, outcome))
        if self._task is None:
            self._task = asyncio.create_task(self._commit_waiting())
        return await outcome

    async def close(self) -> None:
        if self._task:
            await self._task
        self._thread.shutdown()

    async def _commit_waiting(self) -> None:
        while self._waiting:
            count = min(len(self._waiting), CHUNK)  # which the file's reserve is made for
            await self._settle([self._waiting.popleft() for _ in range(count)])
        self._task = None

    async def _settle(self, group: list[_Change]) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with self._journal:
                group = [change for change in group if not change.outcome.cancelled()]
                results = await loop.run_in_executor(self._thread, self._commit, group)
        except Exception as error:
            for change in group:
                if len(group) > 1:  # an open that finds no room must not fail the close beside it
                    await self._settle([change])
                elif not change.outcome.cancelled():
                    change.outcome.set_exception(error)
        else:
            for change, result in zip(group, results, strict=True):
                if not change.outcome.cancelled():
                    change.outcome.set_result(result)

    def _commit(self, group: list[_Change]) -> list[Any]:
        with self._tables.writing() as txn:
            return [change.apply(txn) for change in group]
