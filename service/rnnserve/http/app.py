"""The ASGI application."""

from collections.abc import AsyncIterator, Sized
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from rnnserve.http.access import PUBLIC, Access
from rnnserve.http.dispatch import Dispatcher
from rnnserve.http.request import HttpRequest
from rnnserve.http.routes import openapi, table
from rnnserve.service import running
from rnnserve.support.failures import as_problem
from rnnserve.support.settings import Settings
from rnnserve.wire import encodings
from rnnserve.wire.problems import Problem
from rnnserve.wire.release import release
from rnnserve.wire.replies import ProblemDetails

_DESCRIPTION = """Recurrent networks (RNN, LSTM, GRU) over HTTP.

The examples run as they stand, from the top down. Every message is JSON or MessagePack.
Steps also travel over a WebSocket at `/v1/cells/{name}/ws`, and raw frames or audio over one at
`/v1/cells/{name}/live`. Triton's and KServe's clients
find the Open Inference Protocol at `/v2`."""


def create_app(
    settings: Settings, metrics_folder: Path | None = None, connections: Sized = ()
) -> ASGIApp:
    """Plain ASGI, so middleware that wraps it covers every route."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with running(settings, metrics_folder, connections) as service:
            yield {"service": service}

    fastapi = FastAPIOffline(
        title="rnnserve",
        version=release(),
        description=_DESCRIPTION,
        lifespan=lifespan,
        openapi_tags=[{"name": section} for section in table.SECTIONS],
        redoc_url=None,
        static_url=table.ASSETS,
        swagger_ui_parameters={"validatorUrl": None},  # or the page asks an outside service
        generate_unique_id_function=lambda route: route.name,
        responses={"default": {"model": ProblemDetails, "description": "A refusal."}},
    )
    for section, routes in table.SECTIONS.items():
        for route in routes:
            _add_route(fastapi, route, tags=[section])
    for route in table.UNLISTED:
        _add_route(fastapi, route, include_in_schema=False)
    for kind in HTTPException, RequestValidationError, Exception:
        fastapi.add_exception_handler(kind, _refuse)

    access = Access(settings)
    public = {route.path for route in table.ROUTES if route.role is PUBLIC}
    openapi.complete(fastapi, public, needs_key=access.needs_key)
    app = Dispatcher(table.ROUTES, fastapi, access)
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["retry-after", "x-request-id"],
    )


def _add_route(fastapi: FastAPI, route: table.Route, **options: Any) -> None:
    if route.handler is None or route.method == "WEBSOCKET":
        return
    options |= openapi.description_of(route.handler)
    fastapi.add_api_route(
        route.path, route.handler, methods=[route.method], name=route.label, **options
    )


async def _refuse(fastapi_request: Request, error: Exception) -> Response:
    request: HttpRequest = fastapi_request.scope[openapi.REQUEST]
    if isinstance(error, RequestValidationError):
        return request.refuse(encodings.invalid(error.errors()))
    if not isinstance(error, HTTPException):
        return request.refuse(as_problem(error))
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    reply = request.refuse(Problem(code, f"nothing answers {request.method} {request.path:.200}"))
    reply.headers.update(error.headers or {})
    return reply
