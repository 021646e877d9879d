"""Runs the live streams of one model together. It has no timer: what waits runs at once."""

import asyncio
from collections import defaultdict, deque
from contextvars import Context
from itertools import islice
from operator import itemgetter
from time import perf_counter

from rnnserve.streams.live.model import Chunk, LiveModel
from rnnserve.streams.live.stream import LEAST_CHUNK, LiveStream
from rnnserve.support.failures import as_problem
from rnnserve.support.metrics import Metrics
from rnnserve.support.resources.budget import Reservation
from rnnserve.support.resources.offload import LOOP_COST, Offload
from rnnserve.wire.problems import Problem

MAX_STREAMS = 64  # of a batch

_SHORT_CHUNK = 16  # frames; a stream that has more is sending faster than real time
_LONGEST_CHUNK = 256


class _ReadyStreams:
    """Those that have frames to run. Keys take equal parts of a batch."""

    def __init__(self) -> None:
        self.by_owner: dict[str, deque[LiveStream]] = defaultdict(deque)
        self.task: asyncio.Task[None] | None = None  # that runs them, a batch at a time

    def take(self) -> list[LiveStream]:
        owners = list(islice(self.by_owner, MAX_STREAMS))
        owners.sort(key=lambda owner: len(self.by_owner[owner]))  # others use what a key leaves
        streams: list[LiveStream] = []
        for place, owner in enumerate(owners):
            queue = self.by_owner.pop(owner)
            part = (MAX_STREAMS - len(streams)) // (len(owners) - place)
            streams += [queue.popleft() for _ in range(min(part, len(queue)))]
            if queue:
                self.by_owner[owner] = queue
        return [stream for stream in streams if not stream.is_over]


class LiveBatcher:
    """Long backlogs run in batches of their own, so that they do not hold up real-time streams."""

    def __init__(
        self, name: str, model: LiveModel, memory: Reservation, offload: Offload, metrics: Metrics
    ) -> None:
        self._name = name
        self._model = model
        self._memory = memory  # for batches that run beside the loop
        self._offload = offload
        self._metrics = metrics
        self._short = _ReadyStreams()
        self._long = _ReadyStreams()

    def enqueue(self, stream: LiveStream, frames: int) -> None:
        ready = self._short if frames <= _SHORT_CHUNK else self._long
        ready.by_owner[stream.owner].append(stream)
        if ready.task is None:
            # A batch logs under none of its sockets' ids.
            ready.task = asyncio.create_task(self._run(ready), context=Context())

    def cancel(self) -> None:
        """Once its last stream has closed."""
        for ready in self._short, self._long:
            ready.by_owner.clear()
            if ready.task:
                ready.task.cancel()
                ready.task = None

    async def _run(self, ready: _ReadyStreams) -> None:
        longest = _SHORT_CHUNK if ready is self._short else _LONGEST_CHUNK
        while True:
            streams = ready.take()
            try:
                if streams:
                    await self._run_batch(streams, longest)
            except Exception as error:
                problem = as_problem(error).detached()
                for stream in streams:
                    stream.finish(problem)
            if not ready.by_owner:
                break
            await asyncio.sleep(0)  # the sockets are read between batches
        ready.task = None

    async def _run_batch(self, streams: list[LiveStream], longest: int) -> None:
        affordable = LOOP_COST // (len(streams) * self._model.frame_work)
        most_frames = min(max(affordable, LEAST_CHUNK), longest)
        taken = [(stream.take(most_frames), stream) for stream in streams]
        taken.sort(key=lambda pair: -pair[0].frames)  # the engine runs neighbours in lockstep
        chunks = list(map(itemgetter(0), taken))
        outputs = await self._advance(streams[0].owner, chunks)

        self._metrics.batch(self._name, len(streams))
        now = perf_counter()
        for (_, stream), output in zip(taken, outputs, strict=True):
            if stream.is_over:
                continue
            if isinstance(output, Problem):
                stream.finish(output)
            else:
                self._metrics.request(self._name, "live_step", 200, now - stream.ready_at)
                stream.deliver(output)

    async def _advance(self, owner: str, chunks: list[Chunk]) -> list[bytes | Problem]:
        model = self._model
        frames = sum([chunk.frames for chunk in chunks])
        work = max(frames * model.frame_work, model.served.least_work)
        if work <= LOOP_COST:
            return model.advance(chunks)
        # The streams were admitted already, so this is counted but never refused.
        nbytes = model.signature.cost(chunks[0].frames * model.frame_steps, len(chunks)).nbytes
        self._memory.keep(self._memory.size + nbytes)
        try:
            return await self._offload.run(owner, work, model.advance, chunks, is_live=True)
        finally:
            self._memory.give_back(nbytes)
