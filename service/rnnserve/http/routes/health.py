"""Probes, which need no key."""

from fastapi import APIRouter

from rnnserve.http.exchange import Admitted
from rnnserve.problems import Problem

router = APIRouter(tags=["health"])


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
