"""Live streams."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from rnnserve.http import examples
from rnnserve.http.exchange import Admitted
from rnnserve.http.openapi import CellName, StreamId, takes
from rnnserve.wire import replies
from rnnserve.wire.requests import NAME_PATTERN, OpenStream, Step, StepMany

router = APIRouter(tags=["streams"])
teardown = APIRouter(tags=["closing streams"])


@router.put(
    "/{name}/streams/{id}",
    status_code=201,
    response_model=replies.StreamInfo,
    responses={200: {"model": replies.StreamInfo, "description": "A repeat of the same open."}},
    openapi_extra=takes(OpenStream, examples.OPEN_STREAM),
)
async def open_stream(exchange: Admitted, name: CellName, id: StreamId) -> Response:
    """Open a stream from zero, from a given state, or as a fork of another."""
    request = await exchange.read(OpenStream)
    info, is_new = await exchange.service.streams.open(name, id, request, exchange.caller)
    return await exchange.reply(info, 201 if is_new else 200)


@router.post(
    "/{name}/streams/{id}/step",
    response_model=replies.Stepped,
    openapi_extra=takes(Step, examples.STEP),
)
async def step(exchange: Admitted, name: CellName, id: StreamId) -> Response:
    """Advance a stream by a chunk. Repeating the latest step gives the same reply."""
    steps = exchange.service.steps
    ticket = await steps.submit(name, id, await exchange.read(Step), exchange.caller)
    return await exchange.reply(await steps.reply(ticket))


@router.post(
    "/{name}/step",
    response_model=replies.SteppedMany,
    openapi_extra=takes(StepMany, examples.STEP_MANY),
)
async def step_many(exchange: Admitted, name: CellName) -> Response:
    """Advance many streams. Each succeeds or fails by itself."""
    steps = exchange.service.steps
    ticket = await steps.submit_many(name, await exchange.read(StepMany), exchange.caller)
    return await exchange.reply(await steps.reply(ticket))


@router.get("/{name}/streams", response_model=replies.StreamPage)
async def list_streams(
    exchange: Admitted,
    name: CellName,
    after: Annotated[str, Query(pattern=f"^({NAME_PATTERN})?$")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The key's live streams in the order of their ids. An admin sees all."""
    streams = exchange.service.streams
    return await exchange.reply(await streams.page(name, exchange.caller, after, limit))


@router.get("/{name}/streams/{id}", response_model=replies.StreamInfo)
async def read_stream(
    exchange: Admitted, name: CellName, id: StreamId, epoch: str | None = None
) -> Response:
    """The stream with its state."""
    streams = exchange.service.streams
    return await exchange.reply(await streams.read(name, id, exchange.caller, epoch))


@teardown.delete("/{name}/streams/{id}", status_code=204)
async def close_stream(
    exchange: Admitted, name: CellName, id: StreamId, epoch: str | None = None
) -> None:
    await exchange.service.streams.close(name, id, exchange.caller, epoch)
