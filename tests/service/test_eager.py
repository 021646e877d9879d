import asyncio
from contextvars import ContextVar

import pytest

from rnnserve.http.eager import EagerTasks

NAME = ContextVar("name")


def test_a_job_runs_at_once_in_the_makers_context():
    seen = []

    async def job():
        seen.append(NAME.get())

    NAME.set("maker")
    tasks = EagerTasks()
    NAME.set("caller")
    tasks.start(job())  # with no loop, so there is no task
    assert seen == ["maker"]


@pytest.mark.parametrize(
    ("settle", "expected"),
    [
        (lambda future: future.set_result(7), int),
        (lambda future: future.set_exception(OSError()), OSError),
        (lambda future: future.cancel(), asyncio.CancelledError),
    ],
)
@pytest.mark.parametrize("turns_before", [0, 2])
def test_a_job_that_waits_goes_on_in_a_task_of_its_own(settle, expected, turns_before):
    async def main():
        future, seen = asyncio.Future(), asyncio.Queue()

        async def job():
            try:
                outcome = await future
            except BaseException as error:
                outcome = error
            await asyncio.sleep(0)
            seen.put_nowait((type(outcome), asyncio.current_task()))

        tasks = EagerTasks()
        tasks.start(job())
        for _ in range(turns_before):
            await asyncio.sleep(0)
        settle(future)
        outcome, task = await asyncio.wait_for(seen.get(), 10)
        assert outcome is expected
        assert task is not asyncio.current_task()

    asyncio.run(main())
