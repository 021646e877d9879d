"""The one way in: every request and WebSocket is admitted here, sent on, and accounted for."""

import re
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rnnserve.http import journal
from rnnserve.http.access import PUBLIC, Access
from rnnserve.http.connections import SURPLUS
from rnnserve.http.exchange import Exchange
from rnnserve.http.protocol import PROTOCOL
from rnnserve.http.routes import inference, streams
from rnnserve.http.v2 import routes as v2
from rnnserve.http.websocket import RESTART, StepSocket
from rnnserve.support.failures import as_problem, cut_off
from rnnserve.support.problems import Problem
from rnnserve.wire.requests import NAME_PATTERN

_CELL = f"/v1/cells/({NAME_PATTERN})"
_STREAM = f"{_CELL}/streams/({NAME_PATTERN})"
_SOCKET = re.compile(f"{_CELL}/ws")
# FastAPI's routing costs more than a step does, so these go straight to their handlers.
_SHORTCUTS: list[tuple[str, re.Pattern[str], Callable[..., Awaitable[Response]]]] = [
    ("POST", re.compile(f"{_STREAM}/step"), streams.step),
    ("POST", re.compile(f"{_CELL}/step"), streams.step_many),
    ("POST", re.compile(f"{_CELL}/forward"), inference.forward),
    ("POST", re.compile(f"{_CELL}/backward"), inference.backward),
    ("POST", re.compile(f"/v2/models/({NAME_PATTERN})(?:/versions/1)?/infer"), v2.infer),
    ("PUT", re.compile(_STREAM), streams.open_stream),
]


class Gate:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (kind := scope["type"]) == "lifespan":
            return await self._app(scope, receive, send)
        exchange = Exchange(scope, receive)
        id_header = journal.REQUEST_ID, journal.begin(exchange)
        method, path = scope.get("method", "GET"), scope["path"]
        try:
            self._admit(exchange, scope, method, path)
            if kind == "websocket":
                respond = await _socket(exchange, path)
            else:
                respond = await _shortcut(exchange, method, path) or self._app
        except Exception as error:
            respond = exchange.refuse(as_problem(error), path)
        except CancelledError:
            respond = exchange.refuse(cut_off(method, path), path)
        if isinstance(respond, Response):
            exchange.service.buffers.release(exchange)
            respond.raw_headers.append(id_header)
            journal.end(exchange, method, path, respond.status_code)
            if (protocol := scope["state"].get(PROTOCOL)) and protocol.send_at_once(scope, respond):
                return None
            return await respond(scope, receive, send)

        if kind == "websocket":
            journal.end(exchange, method, path, HTTPStatus.SWITCHING_PROTOCOLS.value)
            try:
                return await respond(scope, receive, send)
            except CancelledError:  # at the end of shutdown_timeout
                # The client may have gone, or read nothing until the loop ends.
                with suppress(OSError, RuntimeError, CancelledError):
                    await send({"type": "websocket.close", "code": RESTART})
                return None

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), id_header]
                if route := scope.get("route"):
                    exchange.route, exchange.cell = route.name, scope["path_params"].get("name", "")
                journal.end(exchange, method, path, message["status"])
            await send(message)

        scope["exchange"] = exchange
        try:
            return await respond(scope, receive, send_with_id)
        finally:
            exchange.service.buffers.release(exchange)
            del scope["exchange"]  # which refers back to it

    def _admit(self, exchange: Exchange, scope: Scope, method: str, path: str) -> None:
        if not path.startswith("/v1") and PUBLIC.fullmatch(path):
            return
        if SURPLUS in scope["state"]:
            raise Problem("overloaded", "too many connections are open (max_connections)")
        exchange.caller = self._access.identify(method, path, exchange.headers)


async def _socket(exchange: Exchange, path: str) -> ASGIApp:
    if not (match := _SOCKET.fullmatch(path)):
        raise Problem("not_found", "WebSockets are served at /v1/cells/{name}/ws")
    exchange.route, exchange.cell = "open_socket", match[1]
    await exchange.service.catalogue.record(match[1])
    return StepSocket(exchange.service, match[1], exchange.caller)


async def _shortcut(exchange: Exchange, method: str, path: str) -> Response | None:
    for wanted, pattern, handler in _SHORTCUTS:
        if method == wanted and (match := pattern.fullmatch(path)):
            exchange.route, exchange.cell = handler.__name__, match[1]
            return await handler(exchange, *match.groups())
    return None
