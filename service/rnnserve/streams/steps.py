"""The one way in for steps, whatever carried them."""

import math
from collections.abc import Awaitable
from typing import Any

import msgspec

from rnnserve.arrays import shape_of
from rnnserve.catalogue import Catalogue
from rnnserve.keys import Caller
from rnnserve.metrics import Metrics
from rnnserve.offload import COST_OF_VALUE, Offload
from rnnserve.problems import Problem
from rnnserve.settings import Settings
from rnnserve.stores.base import Store
from rnnserve.streams import refusals
from rnnserve.streams import rows as row_codec
from rnnserve.streams.batcher import Batcher
from rnnserve.streams.records import owner_field
from rnnserve.streams.rows import Row
from rnnserve.streams.stepper import Stepper
from rnnserve.wire.requests import Step, StepMany

# A long chunk takes more places in the queue, which bounds both its memory and its delay.
_VALUES_PER_PLACE = 4096
_COST_PER_PLACE = 2**19
_MOST_PLACES_FOR_COST = 1024  # so that a few very long chunks do not shut the others out


class Ticket(msgspec.Struct):
    """A request that has its place in the queue. Hand it to `Steps.reply`."""

    cell: str
    rows: list[Row]
    is_many: bool
    places: int
    done: Awaitable[None]


class Steps:
    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        offload: Offload,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._catalogue, self._offload, self._limit = catalogue, offload, settings.max_queued_steps
        self._batcher = Batcher(Stepper(store, catalogue, offload, metrics).run)
        self.by_cell, self.pin = self._batcher.by_cell, self._batcher.pin
        self.queued = 0

    async def submit(self, cell: str, id: str, request: Step, caller: Caller) -> Ticket:
        values, owner = math.prod(shape_of(request.x)), owner_field(caller.name)
        rows = await self._offload.run(values * COST_OF_VALUE, row_codec.row_of, id, request, owner)
        return self._enqueue(cell, rows, values, is_many=False)

    async def submit_many(self, cell: str, request: StepMany, caller: Caller) -> Ticket:
        values, owner = math.prod(shape_of(request.x)), owner_field(caller.name)
        rows = await self._offload.run(values * COST_OF_VALUE, row_codec.rows_of, request, owner)
        return self._enqueue(cell, rows, values, is_many=True)

    async def reply(self, ticket: Ticket) -> dict[str, Any]:
        """The members of `replies.Stepped` or `replies.SteppedMany`, once they are committed."""
        try:
            await ticket.done
        finally:
            self.queued -= ticket.places
        rows = ticket.rows
        if rows[0].form.refusal and (doubt := refusals.in_doubt(rows, ticket.is_many)):
            raise doubt
        if not ticket.is_many:
            return row_codec.reply_to_one(rows)
        form = rows[0].form
        if form.refusal and all(row.error for row in rows):
            raise form.refusal.detached()
        if (model := form.model) is None:  # no stream ran, but the zeros need a shape
            model = await self._catalogue.current(ticket.cell)
            model.check_limits(form.steps, form.streams)
        cost = form.steps * form.streams * model.output_frame.itemsize // 4 * COST_OF_VALUE
        return await self._offload.run(cost, row_codec.reply_to_many, rows, model)

    def admit(self) -> None:
        if self.queued >= self._limit:
            raise Problem("overloaded", "too many steps are waiting (max_queued_steps)")

    async def drain(self) -> None:
        await self._batcher.drain()

    def _enqueue(self, cell: str, rows: list[Row], values: int, *, is_many: bool) -> Ticket:
        self.admit()
        places = len(rows) + values // _VALUES_PER_PLACE
        model = self._catalogue.likely_model(cell)
        if model and (cost := model.cost(rows[0].form.steps, len(rows))) > _COST_PER_PLACE:
            places += min(cost // _COST_PER_PLACE, _MOST_PLACES_FOR_COST)
        self.queued += places
        return Ticket(cell, rows, is_many, places, self._batcher.submit(cell, rows))
