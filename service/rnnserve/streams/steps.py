"""The one way in for steps, whatever carried them."""

from typing import Any, cast

from rnnserve.models.catalogue import Catalogue
from rnnserve.models.loaded import LoadedModels
from rnnserve.streams import intake, pending
from rnnserve.streams.batching import admission
from rnnserve.streams.batching.batcher import Batcher
from rnnserve.streams.batching.runner import BatchRunner
from rnnserve.streams.batching.sizes import StepSizes
from rnnserve.streams.pending import PendingStep
from rnnserve.support.resources.offload import COST_OF_VALUE, LOOP_COST, Offload
from rnnserve.support.resources.requester import Requester
from rnnserve.support.resources.shares import QueueShares
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import SocketStep, Step, StepMany

_VALUES_PER_PLACE = 4096  # a long chunk takes more places in the queue, which bounds its delay
_COST_OF_STREAM = 2**13  # in a request for many: its digest, its seq, and any error


class StepQueue:
    """Submitting a request queues it. Hand its pending step to `reply`, or first to `watch`.

    A step that is watched and no longer wanted goes to `abandon`, before its memory is released.
    """

    def __init__(
        self,
        runner: BatchRunner,
        catalogue: Catalogue,
        loaded: LoadedModels,
        offload: Offload,
        settings: Settings,
    ) -> None:
        self._catalogue = catalogue
        self._loaded = loaded
        self._offload = offload
        self._sizes = StepSizes()
        self._places = QueueShares(settings.max_queued_steps)
        self._batcher = Batcher(runner.run, self._places)
        self.watch = self._batcher.watch
        self.abandon = self._batcher.abandon
        self.pin = self._batcher.pin
        self.by_cell = self._batcher.by_cell
        self.close = self._batcher.close

    def admit(self, owner: str) -> None:
        if not self._places.has_room_for(owner):
            raise Problem("overloaded", "too many steps are waiting (max_queued_steps)")

    async def submit(self, cell: str, id: str, request: Step, requester: Requester) -> PendingStep:
        cost = request.x.size * COST_OF_VALUE
        if cost <= LOOP_COST:
            return self._enqueue(intake.for_one(cell, requester, request, id))
        owner = requester.caller.name
        step = await self._offload.run(
            owner, cost, intake.for_one, cell, requester, request, id, is_live=True
        )
        return self._enqueue(step)

    async def submit_many(self, cell: str, request: StepMany, requester: Requester) -> PendingStep:
        owner = requester.caller.name
        cost = request.x.size * COST_OF_VALUE + len(request.streams) * _COST_OF_STREAM
        step = await self._offload.run(
            owner, cost, intake.for_many, cell, requester, request, is_live=True
        )
        return self._enqueue(step)

    def submit_small(
        self, cell: str, request: SocketStep | StepMany, requester: Requester
    ) -> PendingStep:
        """For a socket's message that is known to be small enough for the event loop."""
        if type(request) is SocketStep:  # pydantic makes `isinstance` slow
            return self._enqueue(intake.for_one(cell, requester, request, request.stream))
        return self._enqueue(intake.for_many(cell, requester, cast(StepMany, request)))

    async def reply(self, step: PendingStep) -> dict[str, Any]:
        """The members of `replies.Stepped` or `replies.SteppedMany`, once they are committed."""
        if not step.is_settled:
            await self._batcher.wait(step)
        if step.errors and (refusal := pending.whole_refusal(step)):
            raise refusal
        served = step.served
        if served is None:  # no stream ran, but the zeros need a shape
            served = await self._catalogue.current(step.cell)
            admission.reserve(served, step)
        cost = step.reply_values * COST_OF_VALUE + len(step.errors) * _COST_OF_STREAM
        if cost <= LOOP_COST:
            return pending.reply(step, served)
        return await self._offload.run(step.owner, cost, pending.reply, step, served, is_live=True)

    def likely_reply_bytes(self, step: PendingStep) -> int | None:
        """Before the step has run. None, until a step has loaded its model."""
        nbytes = step.size.output_bytes
        return None if nbytes is None else nbytes + step.rows * admission.ERROR_BYTES

    def _enqueue(self, step: PendingStep) -> PendingStep:
        self.admit(step.owner)
        x = step.inputs["x"]
        step.requester.memory.add_now(x.nbytes)
        step.size = self._sizes.of(self._loaded.latest(step.cell), step.steps, step.rows)
        step.places = step.rows + x.size // _VALUES_PER_PLACE + step.size.places_for_work
        self._batcher.submit(step)
        return step
