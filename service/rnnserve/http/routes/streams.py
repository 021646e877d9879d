"""Live streams."""

from typing import Annotated

from fastapi import Query, Response

from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import Admitted, CellName, StreamId, described, takes
from rnnserve.wire import replies
from rnnserve.wire.requests import NAME_PATTERN, OpenStream, Step, StepMany


@described(
    status_code=201,
    response_model=replies.StreamInfo,
    responses={200: {"model": replies.StreamInfo, "description": "A repeat of the same open."}},
    openapi_extra=takes(OpenStream, examples.OPEN_STREAM),
)
async def open_stream(request: Admitted, name: CellName, id: StreamId) -> Response:
    """Open a stream from zero, from a given state, or as a fork of another."""
    message = await request.read(OpenStream)
    info, is_new = await request.service.streams.open(name, id, message, request.caller)
    return await request.reply(info, 201 if is_new else 200)


@described(
    response_model=replies.Stepped,
    openapi_extra=takes(Step, examples.STEP),
)
async def step(request: Admitted, name: CellName, id: StreamId) -> Response:
    """Advance a stream by a chunk. Repeating the latest step gives the same reply."""
    steps = request.service.steps
    pending = await steps.submit(name, id, await request.read(Step), request.requester)
    return await request.reply(await steps.reply(pending))


@described(
    response_model=replies.SteppedMany,
    openapi_extra=takes(StepMany, examples.STEP_MANY),
)
async def step_many(request: Admitted, name: CellName) -> Response:
    """Advance many streams. Each succeeds or fails by itself."""
    steps = request.service.steps
    pending = await steps.submit_many(name, await request.read(StepMany), request.requester)
    return await request.reply(await steps.reply(pending))


@described(response_model=replies.StreamPage)
async def list_streams(
    request: Admitted,
    name: CellName,
    after: Annotated[str, Query(pattern=f"^({NAME_PATTERN})?$")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Response:
    """The key's live streams in the order of their ids. An admin sees all."""
    streams = request.service.streams
    return await request.reply(await streams.page(name, request.caller, after, limit))


@described(response_model=replies.StreamInfo)
async def read_stream(
    request: Admitted, name: CellName, id: StreamId, epoch: str | None = None
) -> Response:
    """The stream with its state."""
    streams = request.service.streams
    return await request.reply(await streams.read(name, id, request.caller, epoch))


@described(status_code=204)
async def close_stream(
    request: Admitted, name: CellName, id: StreamId, epoch: str | None = None
) -> None:
    await request.service.streams.close(name, id, request.caller, epoch)
