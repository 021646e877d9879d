"""Chooses which waiting steps run together. It has no timer: what waits runs at once.

Steps on one stream run in the order of their arrival. Chunks of very different lengths take
separate lanes, so that a short one is neither padded to a long one nor kept waiting by it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import chain

import msgspec

from rnnserve.streams.rows import Row

MAX_ROWS = 128  # of a batch, which then stays in the processor's cache
MAX_FRAMES = 8192  # rows times steps, whose replies all leave at once
_ENOUGH_ROWS = 64  # a request of this many gains nothing by waiting for company

Run = Callable[[str, list[Row]], Awaitable[None]]


class _Request(msgspec.Struct):
    rows: list[Row]
    ids: list[str]
    lane: int
    done: asyncio.Future[None]


class _Queue:
    """One cell's."""

    def __init__(self) -> None:
        self.waiting: list[_Request] = []
        self.running_ids: set[str] = set()
        self.lanes: dict[int, tuple[list[_Request], asyncio.Future[None]]] = {}
        self.is_scheduled = False

    def take(self) -> dict[int, list[_Request]]:
        """For each idle lane, the requests that no earlier step on their streams holds up."""
        taken: dict[int, list[_Request]] = {}
        left, held_up = [], set[str]()
        for request in self.waiting:
            ids, lane = request.ids, request.lane
            if (
                lane in self.lanes
                or not self.running_ids.isdisjoint(ids)
                or (held_up and not held_up.isdisjoint(ids))
            ):
                left.append(request)
                held_up.update(ids)
            else:
                taken.setdefault(lane, []).append(request)
                self.running_ids.update(ids)
        self.waiting = left
        return taken


class Batcher:
    """`run` gets a cell's name and rows on distinct streams. It settles each and never raises."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._queues: dict[str, _Queue] = {}
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # a batch logs under none of its requests' ids

    def submit(self, cell: str, rows: list[Row]) -> Awaitable[None]:
        """Queue the rows now. The result must be awaited, and ends when all are settled."""
        steps = rows[0].form.steps
        lane = (((steps - 1) | 1).bit_length() - 1) // 4  # up to 16 steps, 256, 4096 ...
        request = _Request(rows, [row.id for row in rows], lane, self._loop.create_future())
        if (queue := self._queues.get(cell)) is None:
            queue = self._queues[cell] = _Queue()
            queue.waiting.append(request)
            return self._go_first(cell, queue, request)
        queue.waiting.append(request)
        self._schedule(cell, queue)
        return request.done

    async def _go_first(self, cell: str, queue: _Queue, request: _Request) -> None:
        """A request that stays alone runs in its caller's task, which saves two turns of the loop.

        With company it does not: cancelling one caller must not touch another's step.
        """
        try:
            if len(request.rows) < _ENOUGH_ROWS:
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            self._schedule(cell, queue)
            raise
        if len(queue.waiting) == 1 and queue.waiting[0] is request:
            [(lane, requests)] = queue.take().items()
            queue.lanes[lane] = requests, request.done
            await self._run_lane(cell, queue, requests)
        else:
            await request.done

    def pin(self, cell: str, id: str, epoch: int | str) -> None:
        """Give the epoch to the steps on this id that are queued now, and that name none."""
        if queue := self._queues.get(cell):
            for request in chain(queue.waiting, *(running for running, _ in queue.lanes.values())):
                if id in request.ids and (row := request.rows[request.ids.index(id)]).epoch is None:
                    row.epoch = epoch

    def by_cell(self) -> dict[str, int]:
        """How many rows are waiting or running."""
        return {
            cell: len(queue.running_ids) + sum(len(request.ids) for request in queue.waiting)
            for cell, queue in self._queues.items()
        }

    async def drain(self) -> None:
        while self._queues:
            await asyncio.sleep(0.01)

    def _schedule(self, cell: str, queue: _Queue) -> None:
        # The other requests that the same poll brought in run first, and so join the batch.
        if not queue.is_scheduled:
            queue.is_scheduled = True
            self._loop.call_soon(self._dispatch, cell, queue, context=self._context)

    def _dispatch(self, cell: str, queue: _Queue) -> None:
        queue.is_scheduled = False
        for lane, requests in queue.take().items():
            task = self._loop.create_task(self._run_lane(cell, queue, requests))
            queue.lanes[lane] = requests, task

    async def _run_lane(self, cell: str, queue: _Queue, requests: list[_Request]) -> None:
        rows = [row for request in requests for row in request.rows]
        longest = max(request.rows[0].form.steps for request in requests)
        size = max(1, min(MAX_ROWS, MAX_FRAMES // (longest or 1)))
        settled = needed = 0
        try:
            for request in requests:
                needed += len(request.rows)
                while settled < needed:
                    if settled:
                        await asyncio.sleep(0)  # lets the earlier batch's replies leave
                    await self._run(cell, rows[settled : settled + size])
                    settled += size
                queue.running_ids.difference_update(request.ids)
                if not request.done.cancelled():
                    request.done.set_result(None)
        except asyncio.CancelledError:
            queue.running_ids.difference_update(row.id for row in rows)
            raise
        finally:
            del queue.lanes[requests[0].lane]
            if queue.waiting:
                self._schedule(cell, queue)
            elif not queue.lanes:
                del self._queues[cell]
