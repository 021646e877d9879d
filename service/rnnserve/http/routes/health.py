"""Probes, which need no key, metrics, and the server's status."""

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rnnserve.http.routes.openapi import Admitted, described
from rnnserve.wire import replies
from rnnserve.wire.problems import Problem


async def live() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


async def ready(request: Admitted) -> dict[str, str]:
    """The stored cells are compiled and loaded."""
    if not request.service.ready:
        raise Problem("not_ready", "the stored cells are being loaded, or the store is a standby")
    return {"status": "ok"}


@described(response_class=PlainTextResponse)
async def metrics(request: Admitted) -> Response:
    """The figures of all workers, for Prometheus."""
    async with request.service.offload.query(request.caller.name):
        return request.reply_with(await request.service.report(), CONTENT_TYPE_PLAIN_0_0_4)


@described(response_model=replies.ServerStatus)
async def status(request: Admitted) -> Response:
    """The server's memory, connections, store and streams, over all its workers."""
    service = request.service
    async with service.offload.query(request.caller.name):
        return await request.reply(await service.reports.status(ready=service.ready))
