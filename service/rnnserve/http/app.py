"""The ASGI application."""

from asyncio import CancelledError
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

import rnncell
from rnnserve.http import openapi
from rnnserve.http.access import ASSETS, Access
from rnnserve.http.exchange import Exchange
from rnnserve.http.gate import Gate
from rnnserve.http.routes import cells, health, inference, streams
from rnnserve.http.v2 import routes as v2
from rnnserve.service import running
from rnnserve.support.failures import as_problem, cut_off
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings
from rnnserve.wire import encodings
from rnnserve.wire.replies import ProblemDetails

_DESCRIPTION = """Recurrent networks (RNN, LSTM, GRU) over HTTP.

The examples run as they stand, from the top down. Every message is JSON or MessagePack.
Steps also travel over a WebSocket at `/v1/cells/{name}/ws`, and Triton's and KServe's clients
find the Open Inference Protocol at `/v2`."""

# In the order in which their examples run.
CELL_ROUTERS = cells.router, inference.router, streams.router, streams.teardown, cells.teardown


def release() -> str:
    try:
        return version("rnnserve")
    except PackageNotFoundError:  # run from a source tree
        return "0"


def create_app(settings: Settings, tallies: Path | None = None) -> ASGIApp:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with running(settings, tallies) as service:
            yield {"service": service}

    app = FastAPIOffline(
        title="rnnserve",
        version=release(),
        description=_DESCRIPTION,
        lifespan=lifespan,
        openapi_tags=[{"name": router.tags[0]} for router in CELL_ROUTERS],
        redoc_url=None,
        static_url=ASSETS,
        swagger_ui_parameters={"validatorUrl": None},  # or the page asks an outside service
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": ProblemDetails, "description": "A refusal."}},
    )
    for router in CELL_ROUTERS:
        app.include_router(router, prefix="/v1/cells")
    app.include_router(health.router)
    app.include_router(v2.router)
    for kind in Problem, rnncell.Error, HTTPException, RequestValidationError:
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(_refusing_failures)
    access = Access(settings)
    openapi.complete(app, needs_key=access.needs_key)
    return Gate(app, access)


def _refusing_failures(app: ASGIApp) -> ASGIApp:
    """After a handler for `Exception`, Starlette raises it again, which drops the connection."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except (Exception, CancelledError) as error:
            if scope["type"] != "http":
                raise
            cause = (
                error if isinstance(error, Exception) else cut_off(scope["method"], scope["path"])
            )
            reply = await _refuse(Request(scope), cause)
            await reply(scope, receive, send)

    return guarded


async def _refuse(request: Request, error: Exception) -> Response:
    exchange: Exchange = request.scope["exchange"]
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        return exchange.refuse(encodings.invalid(error.errors()), path)
    if not isinstance(error, HTTPException):
        return exchange.refuse(as_problem(error), path)
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    reply = exchange.refuse(Problem(code, f"nothing answers {request.method} {path:.200}"), path)
    reply.headers.update(error.headers or {})
    return reply
