"""Chooses which waiting steps run together. It has no timer: what waits runs at once.

Steps on one stream run in the order of their arrival. Chunks of very different lengths take
separate lanes, so that a short one is neither padded to a long one nor kept waiting by it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import chain

from rnnserve.streams.batch import Span
from rnnserve.streams.tickets import Ticket

MAX_ROWS = 128  # of a batch, which then stays in the processor's cache
MAX_FRAMES = 8192  # rows times steps, whose replies all leave at once
_ENOUGH_ROWS = 64  # a request of this many gains nothing by waiting for company

Run = Callable[[str, list[Span]], Awaitable[None]]


class _Queue:
    """One cell's."""

    def __init__(self) -> None:
        self.waiting: list[Ticket] = []
        # By owner, so that naming another key's stream does not hold it up.
        self.running_ids: dict[bytes, set[str]] = defaultdict(set)
        self.lanes: dict[int, list[Ticket]] = {}
        self.is_scheduled = False

    def take(self) -> dict[int, list[Ticket]]:
        """For each idle lane, the requests that no earlier step on their streams holds up."""
        taken: dict[int, list[Ticket]] = {}
        left: list[Ticket] = []
        held_up: dict[bytes, set[str]] = defaultdict(set)
        for ticket in self.waiting:
            ids, running = ticket.ids, self.running_ids[ticket.owner]
            lane = (((len(ticket.x) - 1) | 1).bit_length() - 1) // 4  # to 16 steps, 256, 4096 ...
            if (
                lane in self.lanes
                or not running.isdisjoint(ids)
                or (held_up and not held_up[ticket.owner].isdisjoint(ids))
            ):
                left.append(ticket)
                held_up[ticket.owner].update(ids)
            else:
                taken.setdefault(lane, []).append(ticket)
                running.update(ids)
        self.waiting = left
        self.lanes |= taken
        return taken


class Batcher:
    """`run` gets a cell and streams, distinct for each owner. It settles each and never raises."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._queues: dict[str, _Queue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # a batch logs under none of its requests' ids
        self.places = 0  # that its tickets take

    def submit(self, ticket: Ticket) -> None:
        """Give it its place in the order. `watch` or `wait` must follow."""
        if (queue := self._queues.get(ticket.cell)) is None:
            queue = self._queues[ticket.cell] = _Queue()
        queue.waiting.append(ticket)
        self.places += ticket.places

    def watch(self, ticket: Ticket, on_settled: Callable[[], None]) -> None:
        if ticket.is_settled:
            on_settled()
        else:
            ticket.on_settled = on_settled
            self._schedule(ticket.cell)

    async def wait(self, ticket: Ticket) -> None:
        """A request that stays alone runs in its caller's task, which saves two turns of the loop.

        With company it does not: cancelling one caller must not touch another's step.
        """
        queue, alone = self._queues[ticket.cell], [ticket]
        if queue.waiting == alone and len(ticket.ids) < _ENOUGH_ROWS:
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                self._schedule(ticket.cell)
                raise
        if queue.waiting == alone and not queue.lanes:
            [lane] = queue.take()
            await self._run_lane(ticket.cell, queue, lane)
        else:
            settled = self._loop.create_future()
            self.watch(ticket, lambda: None if settled.cancelled() else settled.set_result(None))
            await settled

    def pin(self, cell: str, id: str, epoch: int | str) -> None:
        """Give the epoch to the steps on this id that are queued now, and that name none."""
        if queue := self._queues.get(cell):
            for ticket in chain(queue.waiting, *queue.lanes.values()):
                if id in ticket.ids and ticket.epochs[i := ticket.ids.index(id)] is None:
                    ticket.epochs[i] = epoch

    def by_cell(self) -> dict[str, int]:
        """How many streams' steps are waiting or running."""
        return {
            cell: sum(map(len, chain(queue.running_ids.values(), (t.ids for t in queue.waiting))))
            for cell, queue in self._queues.items()
        }

    async def close(self) -> None:
        """At a stop, every caller has had its answer or was cut off: what is left is nobody's."""
        for queue in self._queues.values():
            queue.waiting.clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _schedule(self, cell: str) -> None:
        if (queue := self._queues.get(cell)) and not queue.is_scheduled:
            queue.is_scheduled = True
            self._loop.call_soon(self._dispatch, cell, queue, 1, context=self._context)

    def _dispatch(self, cell: str, queue: _Queue, seen: int) -> None:
        # While each turn of the loop brings more, they are read first: a batch has a fixed cost.
        if seen < (places := sum([ticket.places for ticket in queue.waiting])) < MAX_ROWS:
            self._loop.call_soon(self._dispatch, cell, queue, places)
            return
        queue.is_scheduled = False
        for lane in queue.take():
            self._tasks.add(task := self._loop.create_task(self._run_lane(cell, queue, lane)))
            task.add_done_callback(self._tasks.discard)

    async def _run_lane(self, cell: str, queue: _Queue, lane: int) -> None:
        tickets = queue.lanes[lane]
        try:
            for number, spans in enumerate(_batches(tickets)):
                if number:
                    await asyncio.sleep(0)  # lets the earlier batch's replies leave
                await self._run(cell, spans)
                for ticket, streams in spans:
                    if streams.stop == len(ticket.ids):
                        self._settle(queue, ticket)
        except asyncio.CancelledError:
            for ticket in tickets:
                if not ticket.is_settled:
                    ticket.on_settled = None
                    self._settle(queue, ticket)
            raise
        finally:
            del queue.lanes[lane]
            if queue.waiting:
                self._schedule(cell)
            elif not queue.lanes:
                del self._queues[cell]

    def _settle(self, queue: _Queue, ticket: Ticket) -> None:
        queue.running_ids[ticket.owner].difference_update(ticket.ids)
        self.places -= ticket.places
        on_settled, ticket.on_settled, ticket.is_settled = ticket.on_settled, None, True
        if on_settled:
            on_settled()


def _batches(tickets: list[Ticket]) -> list[list[Span]]:
    longest = max([len(ticket.x) for ticket in tickets])
    size = min(MAX_ROWS, MAX_FRAMES // (longest or 1)) or 1
    batches: list[list[Span]] = []
    room = 0
    for ticket in tickets:
        start, count = 0, len(ticket.ids)
        while start < count:
            if not room:
                batches.append([])
                room = size
            stop = min(count, start + room)
            batches[-1].append((ticket, slice(start, stop)))
            start, room = stop, room - (stop - start)
    return batches
