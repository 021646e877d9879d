"""Stored streams."""

from typing import Annotated

from fastapi import Query, Response

from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import Admitted, CellName, StreamId, described, takes
from rnnserve.wire import replies
from rnnserve.wire.requests import ID_PATTERN, OWNER_PATTERN, Migrate, OpenStream, Step, StepMany

WhoseStream = Annotated[
    str | None,
    Query(pattern=f"^{OWNER_PATTERN}$", description="For an admin: whose stream is meant."),
]


@described(
    status_code=201,
    response_model=replies.StreamInfo,
    responses={200: {"model": replies.StreamInfo, "description": "A repeat, or a resumed stream."}},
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
    after: Annotated[str, Query(pattern=f"^({ID_PATTERN}(/{OWNER_PATTERN})?)?$")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    owner: WhoseStream = None,
) -> Response:
    """The key's open streams in the order of their ids. An admin sees all."""
    streams = request.service.streams
    return await request.reply(await streams.page(name, request.caller, after, limit, owner))


@described(response_model=replies.StreamInfo)
async def read_stream(
    request: Admitted,
    name: CellName,
    id: StreamId,
    epoch: str | None = None,
    owner: WhoseStream = None,
) -> Response:
    """The stream with its state, and the latest frame of its output."""
    streams = request.service.streams
    return await request.reply(await streams.read(name, id, request.caller, epoch, owner))


@described(status_code=204)
async def close_stream(
    request: Admitted,
    name: CellName,
    id: StreamId,
    epoch: str | None = None,
    owner: WhoseStream = None,
) -> None:
    await request.service.streams.close(name, id, request.caller, epoch, owner)


@described(response_model=replies.StreamInfo, openapi_extra=takes(Migrate, {}))
async def migrate_stream(
    request: Admitted,
    name: CellName,
    id: StreamId,
    epoch: str | None = None,
    owner: WhoseStream = None,
) -> Response:
    """Move a stream to another version. It keeps its state and its seq."""
    version = (await request.read(Migrate)).version
    migration = request.service.migration
    return await request.reply(
        await migration.of_one(name, id, version, request.caller, epoch, owner)
    )


@described(response_model=replies.Migrated, openapi_extra=takes(Migrate, {}))
async def migrate_all(request: Admitted, name: CellName) -> Response:
    """Move all of a model's streams to one version, whoever owns them."""
    version = (await request.read(Migrate)).version
    return await request.reply(
        await request.service.migration.of_all(name, version, request.caller)
    )
