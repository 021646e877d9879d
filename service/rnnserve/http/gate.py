"""The one way in: every request and WebSocket is admitted here, then sent on."""

import re
from collections.abc import Awaitable, Callable
from secrets import compare_digest

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rnnserve.failures import as_problem
from rnnserve.http.exchange import Exchange, refusal
from rnnserve.http.routes import inference, streams
from rnnserve.http.v2 import routes as v2
from rnnserve.http.websocket import StepSocket
from rnnserve.problems import Problem
from rnnserve.settings import Settings
from rnnserve.wire.requests import NAME_PATTERN

ASSETS = "/docs/assets"
_PUBLIC = re.compile(
    rf"/healthz|/readyz|/v2/health/(?:live|ready)|/openapi\.json|/docs|{ASSETS}/[^/]+"
)

_CELL = f"/v1/cells/({NAME_PATTERN})"
_STREAM = f"{_CELL}/streams/({NAME_PATTERN})"
_SOCKET = re.compile(f"{_CELL}/ws")
# FastAPI's routing costs more than a step does, so these go straight to their handlers.
_SHORTCUTS: list[tuple[str, re.Pattern[str], Callable[..., Awaitable[Response]]]] = [
    ("POST", re.compile(f"{_STREAM}/step"), streams.step),
    ("POST", re.compile(f"{_CELL}/step"), streams.step_many),
    ("POST", re.compile(f"{_CELL}/forward"), inference.forward),
    ("POST", re.compile(f"/v2/models/({NAME_PATTERN})(?:/versions/1)?/infer"), v2.infer),
    ("PUT", re.compile(_STREAM), streams.open_stream),
]


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.admin_key.get_secret_value().encode() if settings.admin_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        exchange = Exchange(scope, receive)
        try:
            exchange.caller = self._identify(exchange, scope["path"])
            respond = await self._route(exchange, scope)
        except Exception as error:
            respond = refusal(as_problem(error), scope["path"])
        return await respond(scope, receive, send)

    def _identify(self, exchange: Exchange, path: str) -> str:
        if self._key is None or _PUBLIC.fullmatch(path):
            return ""
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not compare_digest(key.strip(), self._key):
            raise Problem("unauthorized", "send a valid key as 'Authorization: Bearer KEY'")
        return "admin"

    async def _route(self, exchange: Exchange, scope: Scope) -> ASGIApp:
        path = scope["path"]
        if scope["type"] == "websocket":
            if not (match := _SOCKET.fullmatch(path)):
                raise Problem("not_found", "WebSockets are served at /v1/cells/{name}/ws")
            await exchange.service.catalogue.record(match[1])
            return StepSocket(exchange.service, match[1])
        for method, pattern, handler in _SHORTCUTS:
            if method == scope["method"] and (match := pattern.fullmatch(path)):
                return await handler(exchange, *match.groups())
        scope["exchange"] = exchange
        return self._app
