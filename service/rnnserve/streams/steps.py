"""The one way in for steps, whatever carried them."""

from typing import Any

from rnnserve.models.catalogue import Catalogue
from rnnserve.stores.base import Store
from rnnserve.stores.records import owner_field
from rnnserve.streams import refusals, tickets
from rnnserve.streams.batcher import Batcher
from rnnserve.streams.stepper import Stepper
from rnnserve.streams.tickets import Ticket
from rnnserve.support.keys import Caller
from rnnserve.support.metrics import Metrics
from rnnserve.support.offload import COST_OF_VALUE, Offload
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings
from rnnserve.wire.requests import Step, StepMany

# A long chunk takes more places in the queue, which bounds both its memory and its delay.
_VALUES_PER_PLACE = 4096
_COST_PER_PLACE = 2**19
_MOST_PLACES_FOR_COST = 1024  # so that a few very long chunks do not shut the others out


class Steps:
    """Submitting a request queues it. Hand its ticket to `reply`, or first to `watch`."""

    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        offload: Offload,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._catalogue, self._offload, self._limit = catalogue, offload, settings.max_queued_steps
        self._batcher = batcher = Batcher(Stepper(store, catalogue, offload, metrics).run)
        self.watch, self.pin = batcher.watch, batcher.pin
        self.by_cell, self.close = batcher.by_cell, batcher.close

    @property
    def queued(self) -> int:
        return self._batcher.places

    async def submit(self, cell: str, id: str, request: Step, caller: Caller) -> Ticket:
        cost, owner = request.x.size * COST_OF_VALUE, owner_field(caller.name)
        ticket = await self._offload.run(cost, tickets.for_one, cell, owner, request, id)
        return self._enqueue(ticket)

    async def submit_many(self, cell: str, request: StepMany, caller: Caller) -> Ticket:
        cost, owner = request.x.size * COST_OF_VALUE, owner_field(caller.name)
        ticket = await self._offload.run(cost, tickets.for_many, cell, owner, request)
        return self._enqueue(ticket)

    async def reply(self, ticket: Ticket) -> dict[str, Any]:
        """The members of `replies.Stepped` or `replies.SteppedMany`, once they are committed."""
        if not ticket.is_settled:
            await self._batcher.wait(ticket)
        if ticket.errors and (refusal := refusals.of_whole_request(ticket)):
            raise refusal
        steps, streams = len(ticket.x), len(ticket.ids)
        if (model := ticket.model) is None:  # no stream ran, but the zeros need a shape
            model = await self._catalogue.current(ticket.cell)
            model.check_limits(steps, streams)
        cost = steps * streams * model.output_frame.itemsize // 4 * COST_OF_VALUE
        return await self._offload.run(cost, tickets.reply, ticket, model)

    def admit(self) -> None:
        if self._batcher.places >= self._limit:
            raise Problem("overloaded", "too many steps are waiting (max_queued_steps)")

    def _enqueue(self, ticket: Ticket) -> Ticket:
        self.admit()
        ticket.places = len(ticket.ids) + ticket.x.size // _VALUES_PER_PLACE
        model = self._catalogue.likely_model(ticket.cell)
        if model and (cost := model.cost(len(ticket.x), len(ticket.ids))) > _COST_PER_PLACE:
            ticket.places += min(cost // _COST_PER_PLACE, _MOST_PLACES_FOR_COST)
        self._batcher.submit(ticket)
        return ticket
