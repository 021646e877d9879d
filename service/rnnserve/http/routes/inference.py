"""Whole sequences."""

from fastapi import Response

from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import Admitted, CellName, described, takes
from rnnserve.wire import replies
from rnnserve.wire.requests import Backward, Forward


@described(
    response_model=replies.Outputs,
    openapi_extra=takes(Forward, examples.FORWARD),
)
async def forward(request: Admitted, name: CellName) -> Response:
    """Run a batch of sequences on a cell, or run a graph once."""
    message = await request.read(Forward)
    outputs = await request.service.inference.forward(name, message, request.requester)
    return await request.reply(outputs)


@described(
    response_model=replies.BackwardReply,
    openapi_extra=takes(Backward, examples.BACKWARD),
)
async def backward(request: Admitted, name: CellName) -> Response:
    """Run forward again and return the gradients, so the server keeps nothing between calls."""
    message = await request.read(Backward)
    gradients = await request.service.inference.backward(name, message, request.requester)
    return await request.reply(gradients)
