"""Probes, which need no key, and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse, RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rnnserve.http.exchange import Admitted
from rnnserve.support.problems import Problem

router = APIRouter(tags=["health"])


@router.get("/", include_in_schema=False)
async def home() -> Response:
    return RedirectResponse("docs")


@router.get("/healthz")
async def live() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@router.get("/readyz")
async def ready(exchange: Admitted) -> dict[str, str]:
    """The stored cells are compiled and loaded."""
    if not exchange.service.ready:
        raise Problem("not_ready", "the stored cells are still being loaded")
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(exchange: Admitted) -> Response:
    """The figures of all workers, for Prometheus."""
    return Response(await exchange.service.report(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
