"""Commits changes to streams in groups, so that those that arrive during a flush share the next."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from rnnserve.stores.embedded.database.stream_file import StreamFile
from rnnserve.stores.embedded.database.tables import CHUNK, Txn

Result = TypeVar("Result")


class _Change(NamedTuple):
    apply: Callable[[Txn], Any]  # may be called again, after its transaction was abandoned
    records: Sequence[bytes]  # that it may write


class _Waiting(NamedTuple):
    change: _Change
    outcome: Future[Any]


class Writer:
    def __init__(self, file: StreamFile) -> None:
        self._file = file
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1, "rnnserve-writer")

    async def write(self, apply: Callable[[Txn], Result], records: Sequence[bytes] = ()) -> Result:
        """Return once the change has lasted. One that writes no records is made in a full store."""
        change = _Change(apply, records)
        if not self._file.is_synced:  # it takes microseconds then
            results: list[Result] = self._commit([change])
            return results[0]
        outcome: Future[Result] = Future()
        self._waiting.append(_Waiting(change, outcome))
        self._thread.submit(self._commit_waiting)
        return await asyncio.wrap_future(outcome)

    def close(self) -> None:
        self._thread.shutdown()

    def _commit_waiting(self) -> None:
        group: list[_Waiting] = []
        while self._waiting and len(group) < CHUNK:  # which the file's reserve is made for
            waiting = self._waiting.popleft()
            if waiting.outcome.set_running_or_notify_cancel():
                group.append(waiting)
        if group:
            self._settle(group)

    def _settle(self, group: list[_Waiting]) -> None:
        try:
            results = self._commit([waiting.change for waiting in group])
        except Exception as error:
            if len(group) == 1:
                group[0].outcome.set_exception(error)
                return
            for waiting in group:  # an open that finds no room must not fail the close beside it
                self._settle([waiting])
        else:
            for waiting, result in zip(group, results, strict=True):
                waiting.outcome.set_result(result)

    def _commit(self, changes: list[_Change]) -> list[Any]:
        with self._file.tables.writing() as txn:
            results = [change.apply(txn) for change in changes]
            sizes = [len(record) for change in changes for record in change.records]
            if sizes:
                self._file.keep_room(txn, sum(sizes), len(sizes))
        return results
