"""Chooses which waiting steps run together. It has no timer: what waits runs at once.

Steps on one stream run in the order of their arrival. Chunks of very different lengths go into
separate buckets, so that a short one is neither padded to a long one nor kept waiting by it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial

import msgspec

from rnnserve.streams.batching.batch import Span
from rnnserve.streams.batching.bucket import Bucket
from rnnserve.streams.batching.order import StreamOrder
from rnnserve.streams.batching.sizes import MAX_ROWS
from rnnserve.streams.pending import PendingStep
from rnnserve.support.resources.shares import QueueShares

_ENOUGH_ROWS = 64  # a request of this many gains nothing by waiting for company
# Looking for company takes a round of the loop. Once this many steps in a row have had none,
# only one in as many looks.
_LONE_STEPS = 8

RunBatch = Callable[[str, list[Span], Callable[[], None] | None], Awaitable[None]]


class _Running:
    """A batch that is under way. It keeps its bucket busy until it has been computed."""

    task: asyncio.Task[None]

    def __init__(self, bucket: Bucket) -> None:
        bucket.is_busy = True
        self.bucket: Bucket | None = bucket
        self.steps: list[PendingStep] = []


class _ModelQueue(msgspec.Struct):
    """The unsettled steps on one model."""

    name: str
    order: StreamOrder
    buckets: defaultdict[int, Bucket]  # by length class
    unblocked: list[PendingStep] = []  # on their way to the buckets
    running: set[_Running] = set()
    rows: int = 0
    is_scheduled: bool = False


class Batcher:
    """`run` gets a model's name, a batch, and what to call once only its commit is left.

    It settles every stream, and never raises.
    """

    def __init__(self, run: RunBatch, places: QueueShares) -> None:
        self._run = run
        self._places = places
        self._queues: dict[str, _ModelQueue] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._context = Context()  # a batch logs under none of its requests' ids
        self._is_closed = False
        self._lone_steps = 0  # in a row

    def submit(self, step: PendingStep) -> None:
        """Give it its place in the order. `watch` or `wait` must follow."""
        queue = self._queues.get(step.cell)
        if queue is None:
            queue = _ModelQueue(step.cell, StreamOrder(), defaultdict(Bucket))
            self._queues[step.cell] = queue
        self._places.take(step.owner, step.places)
        queue.rows += step.rows
        queue.order.add(step)
        if not step.blockers:
            queue.unblocked.append(step)

    def watch(self, step: PendingStep, on_settled: Callable[[], None]) -> None:
        if step.is_settled:
            on_settled()
        else:
            step.on_settled = on_settled
            self._schedule(self._queues[step.cell])

    async def wait(self, step: PendingStep) -> None:
        """Return once it is settled. If this task is cancelled, the step is abandoned."""
        queue = self._queues[step.cell]
        try:
            is_alone = _is_alone(queue, step)
            if is_alone and self._may_get_company(step):
                await asyncio.sleep(0)
                is_alone = _is_alone(queue, step)
            if is_alone:
                await self._run_alone(queue, step)
            else:
                self._lone_steps = 0
                settled = self._loop.create_future()
                self.watch(step, partial(_wake, settled))
                await settled
        except asyncio.CancelledError:
            self.abandon(step)
            raise

    def abandon(self, step: PendingStep) -> None:
        """Its caller has gone. Each of its streams has advanced once, or will not advance."""
        if step.is_settled or step.is_abandoned:
            return
        step.is_abandoned = True
        step.on_settled = None
        self._places.give_back(step.owner, step.places)
        queue = self._queues[step.cell]
        if not step.running:
            step.inputs = {}  # it keeps its place in the order, but not its memory
            self._schedule(queue)
            return
        for batch in queue.running:
            if step in batch.steps and all(s.is_abandoned for s in batch.steps):
                batch.task.cancel()

    def pin(self, cell: str, address: str, epoch: int | str) -> None:
        """Give the epoch to the steps on this stream that are queued now, and that name none."""
        queue = self._queues.get(cell)
        for step in queue.order.steps_on(address) if queue else ():
            index = step.addresses.index(address)
            if step.epochs[index] is None:
                step.epochs[index] = epoch

    def by_cell(self) -> dict[str, int]:
        """How many streams' steps are waiting or running."""
        return {name: queue.rows for name, queue in self._queues.items()}

    async def close(self) -> None:
        """At a stop, every caller has had its answer or was cut off: what is left is nobody's."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _may_get_company(self, step: PendingStep) -> bool:
        if step.rows >= _ENOUGH_ROWS:
            return False
        return self._lone_steps < _LONE_STEPS or self._lone_steps % _LONE_STEPS == 0

    def _schedule(self, queue: _ModelQueue) -> None:
        if not queue.is_scheduled:
            queue.is_scheduled = True
            self._loop.call_soon(self._dispatch, queue, 1, context=self._context)

    def _dispatch(self, queue: _ModelQueue, rows_seen: int) -> None:
        for step in queue.unblocked:
            queue.buckets[step.size.length_class].add(step)
        queue.unblocked.clear()
        idle = [bucket for bucket in queue.buckets.values() if bucket.rows and not bucket.is_busy]
        rows = sum([bucket.rows for bucket in idle])
        if rows_seen < rows < MAX_ROWS:
            # A batch has a fixed cost, so it waits while each round of the loop brings more.
            self._loop.call_soon(self._dispatch, queue, rows)
            return
        queue.is_scheduled = False
        if self._is_closed:
            return
        for bucket in idle:
            batch = _Running(bucket)
            batch.task = self._loop.create_task(self._run_batch(queue, bucket, batch))
            self._tasks.add(batch.task)
            batch.task.add_done_callback(self._tasks.discard)

    async def _run_batch(self, queue: _ModelQueue, bucket: Bucket, batch: _Running) -> None:
        spans, abandoned = bucket.take()
        batch.steps = [step for step, _ in spans] + abandoned
        for step in batch.steps:
            step.running += 1
        queue.running.add(batch)
        try:
            await self._run(queue.name, spans, partial(self._free_bucket, queue, batch))
        except asyncio.CancelledError:
            for step in batch.steps:  # nobody is waiting for these any more
                step.on_settled = None
            raise
        finally:
            queue.running.remove(batch)
            del batch.task  # which refers back to it
            for step in batch.steps:
                step.running -= 1
                if not step.running and step.taken == step.rows:
                    self._settle(queue, step)
            self._free_bucket(queue, batch)
            self._go_on(queue)

    async def _run_alone(self, queue: _ModelQueue, step: PendingStep) -> None:
        """In its caller's task, which saves two rounds of the loop.

        A shared batch has a task of its own, since cancelling one caller must not touch the others.
        """
        self._lone_steps += 1
        queue.unblocked.clear()
        step.taken = step.rows
        step.running = 1
        try:
            await self._run(queue.name, [(step, slice(0, step.rows))], None)
        finally:
            step.running = 0
            self._settle(queue, step)
            self._go_on(queue)

    def _go_on(self, queue: _ModelQueue) -> None:
        if queue.rows:
            self._schedule(queue)
        else:
            del self._queues[queue.name]

    def _free_bucket(self, queue: _ModelQueue, batch: _Running) -> None:
        bucket = batch.bucket
        if bucket is not None:
            batch.bucket = None
            bucket.is_busy = False
            if bucket.rows or queue.unblocked:
                self._schedule(queue)

    def _settle(self, queue: _ModelQueue, step: PendingStep) -> None:
        """Also the abandoned steps that were waiting for it, however long their line."""
        settling = [step]
        while settling:
            step = settling.pop()
            queue.rows -= step.rows
            for following in queue.order.remove(step):
                if following.is_abandoned:
                    settling.append(following)
                else:
                    queue.unblocked.append(following)
            if not step.is_abandoned:
                self._places.give_back(step.owner, step.places)
            step.is_settled = True
            on_settled = step.on_settled
            step.on_settled = None  # which refers back to it
            if on_settled:
                on_settled()


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _is_alone(queue: _ModelQueue, step: PendingStep) -> bool:
    """Whether it is the model's only step, fits one batch, and has not gone into a bucket."""
    return queue.rows == step.rows <= step.size.most_rows and step in queue.unblocked
