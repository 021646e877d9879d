"""Whole sequences."""

from fastapi import APIRouter, Response

from rnnserve.http import examples
from rnnserve.http.exchange import Admitted
from rnnserve.http.openapi import CellName, takes
from rnnserve.wire import replies
from rnnserve.wire.requests import Backward, Forward

router = APIRouter(tags=["inference"])


@router.post(
    "/{name}/forward",
    response_model=replies.Outputs,
    openapi_extra=takes(Forward, examples.FORWARD),
)
async def forward(exchange: Admitted, name: CellName) -> Response:
    """Run a batch of sequences."""
    request = await exchange.read(Forward)
    return await exchange.reply(await exchange.service.inference.forward(name, request))


@router.post(
    "/{name}/backward",
    response_model=replies.Gradients,
    openapi_extra=takes(Backward, examples.BACKWARD),
)
async def backward(exchange: Admitted, name: CellName) -> Response:
    """Run forward again and return the gradients, so the server keeps nothing between calls."""
    request = await exchange.read(Backward)
    return await exchange.reply(await exchange.service.inference.backward(name, request))
