"""Generation: a model's output becomes its next input."""

from fastapi import Response

from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import Admitted, CellName, StreamId, described, takes
from rnnserve.wire.generation import (
    Generate,
    GenerateFromStream,
    GenerateReply,
    StreamGenerateReply,
)


@described(response_model=GenerateReply, openapi_extra=takes(Generate, examples.GENERATE))
async def from_prompt(request: Admitted, name: CellName) -> Response:
    """Run a batch of prompts, and go on from each by feeding the output back."""
    message = await request.read(Generate)
    generation = request.service.generation
    return await request.reply(await generation.from_prompt(name, message, request.requester))


@described(
    response_model=StreamGenerateReply,
    openapi_extra=takes(GenerateFromStream, examples.GENERATE_FROM_STREAM),
)
async def from_stream(request: Admitted, name: CellName, id: StreamId) -> Response:
    """Generate from where a stream stands. The stream does not move."""
    message = await request.read(GenerateFromStream)
    generation = request.service.generation
    return await request.reply(await generation.from_stream(name, id, message, request.requester))
