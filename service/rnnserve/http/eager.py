"""Coroutines that get a task only if they have to wait, as asyncio offers from Python 3.12 on."""

import asyncio
from collections.abc import Coroutine, Generator
from contextlib import suppress
from contextvars import copy_context
from types import coroutine
from typing import Any

Job = Coroutine[Any, Any, None]


class EagerTasks:
    """Jobs run in the context that this was made in.

    Until it first waits, a job is in its caller's task, so it must not set a time-out.
    """

    def __init__(self) -> None:
        self._context = copy_context()
        self._waiting: set[asyncio.Task[None]] = set()

    def start(self, job: Job) -> None:
        context = self._context.copy()
        try:
            awaited = context.run(job.send, None)
        except StopIteration:
            return
        self._waiting.add(task := asyncio.create_task(_continued(job, awaited), context=context))
        task.add_done_callback(self._waiting.discard)


async def _continued(job: Job, awaited: object) -> None:
    await _handed_over(job, awaited)


@coroutine
def _handed_over(job: Job, awaited: object) -> Generator[Any, None, None]:
    with suppress(Exception, asyncio.CancelledError):  # the job gets them from the future itself
        yield awaited
    yield from job.__await__()
