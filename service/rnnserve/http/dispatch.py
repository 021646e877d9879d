"""The one way in: every request and WebSocket is matched, admitted, answered and recorded here."""

import re
from asyncio import CancelledError, current_task
from collections import defaultdict
from collections.abc import Sequence
from http import HTTPStatus

import msgspec
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rnnserve.http import access_log
from rnnserve.http.access import ADMIN, INFERENCE, PUBLIC, Access
from rnnserve.http.connections.connection import CONNECTION, Connection, too_many_connections
from rnnserve.http.reply import Reply
from rnnserve.http.request import HttpRequest, RequestHead
from rnnserve.http.routes.openapi import REQUEST
from rnnserve.http.routes.table import COMMITS, READS, Route
from rnnserve.support.failures import as_problem
from rnnserve.support.keys import Caller
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import ID_PATTERN, NAME_PATTERN

HUNG_UP = 499  # recorded for a request whose caller left first, as nginx does

_Entry = tuple[re.Pattern[str], Route]


class _Admission(msgspec.Struct):
    """What follows from a head alone. A connection keeps it for the requests that repeat it."""

    head: RequestHead
    route: Route | None
    names: tuple[str, ...] | None  # in the path, if it takes the fast path
    caller: Caller | None = None  # once it is known, unless by a token, which may expire


class Dispatcher:
    """An ASGI application. It runs the fast routes itself, and hands the others to FastAPI."""

    def __init__(self, routes: Sequence[Route], fastapi: ASGIApp, access: Access) -> None:
        self._fastapi = fastapi
        self._access = access
        self._patterns = {route.path: compile_path(route.path)[0] for route in routes}
        self._all: list[_Entry] = [(self._patterns[route.path], route) for route in routes]
        # By their method and last segment. They match valid names only: FastAPI refuses the others.
        self._fast: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
        for route in routes:
            if route.fast:
                path = route.path.format(name=f"({NAME_PATTERN})", id=f"({ID_PATTERN})")
                pattern = re.compile(path)
                self._fast[route.method, route.path.rpartition("/")[2]].append((pattern, route))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._fastapi(scope, receive, send)
            return
        connection: Connection | None = scope["state"].get(CONNECTION)  # other servers give none
        admission = self._admission_for(scope, connection)
        route = admission.route
        names = admission.names
        request = HttpRequest(scope, receive, admission.head)
        id_header = access_log.begin(request)
        is_admitted = False
        try:
            try:
                self._admit(request, admission)
                is_admitted = True
                if route is None or route.handler is None or names is None:
                    await self._hand_to_fastapi(request, id_header, scope, receive, send)
                    return
                request.cell = names[0]
                respond = await route.handler(request, *names)
            except Exception as error:
                if request.status is not None:
                    return  # FastAPI answers a failure, and then raises it again
                respond = request.refuse(as_problem(error))
            except CancelledError:
                if request.status is not None:
                    return
                if connection and connection.is_lost:
                    access_log.end(request, HUNG_UP)
                    return
                respond = request.refuse(_cut_off(route))

            if type(respond) is Reply:
                respond.raw_headers.append(id_header)
                access_log.end(request, respond.status_code)
            else:
                access_log.end(request, HTTPStatus.SWITCHING_PROTOCOLS.value)
            await respond(scope, receive, send)
        except CancelledError:
            pass  # the client has gone, or has read nothing until the server's stop
        finally:
            if is_admitted:
                request.memory.release()
            if connection:
                connection.is_busy = False
                connection.task_to_cancel = None

    def _admission_for(self, scope: Scope, connection: Connection | None) -> _Admission:
        latest: _Admission | None = connection.admission if connection else None
        if latest is not None and latest.head.is_repeated_in(scope):
            return latest
        head = RequestHead(scope)
        admission = _Admission(head, *self._match(head.method, head.path))
        if connection:
            connection.admission = admission
        return admission

    def _match(self, method: str, path: str) -> tuple[Route | None, tuple[str, ...] | None]:
        """The route, and the names in the path if it takes the fast path."""
        last = path.rpartition("/")[2]
        candidates = self._fast.get((method, last)) or self._fast.get((method, "{id}"), [])
        for pattern, route in candidates:
            match = pattern.fullmatch(path)
            if match:
                return route, match.groups()
        if method == "HEAD":
            method = "GET"  # and FastAPI says whether the route takes it
        for pattern, route in self._all:
            if route.method == method and pattern.match(path):
                return route, None
        return None, None

    def _admit(self, request: HttpRequest, admission: _Admission) -> None:
        route = admission.route
        role = INFERENCE if route is None else route.role  # any key may learn that there is none
        connection = request.connection
        if role is not PUBLIC:
            caller = request.caller = admission.caller or self._access.identify(request.headers)
            if caller.model is None:
                admission.caller = caller
            elif route is not None:
                self._check_token(caller.model, route, request.path)
            if role is ADMIN and not caller.is_admin:
                raise Problem("forbidden", f"this needs an admin key, which {caller.name!r} is not")
            if connection and not connection.claim(caller.name):
                request.closes_connection = True
                raise too_many_connections()
        request.open_reservation()
        if route is not None:
            request.label = route.label
            request.is_audited = route.audit
        if connection:
            connection.is_busy = True
            if route is None or route.effect is not COMMITS:
                connection.task_to_cancel = current_task(connection.loop)

    def _check_token(self, model: str, route: Route, path: str) -> None:
        """A token may use only the inference routes whose path names its model."""
        match = self._patterns[route.path].match(path)
        if route.role is ADMIN or match is None or match.groupdict().get("name") != model:
            raise Problem("forbidden", f"this token can only run the model {model!r}")

    async def _hand_to_fastapi(
        self,
        request: HttpRequest,
        id_header: tuple[bytes, bytes],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if scope["type"] == "websocket":
            raise Problem("not_found", "WebSockets are served at /v1/cells/{name}/ws and /live")
        scope = {**scope, REQUEST: request}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), id_header]
                request.cell = scope.get("path_params", {}).get("name", "")
                access_log.end(request, message["status"])
            await send(message)

        await self._fastapi(scope, receive, send_with_id)


def _cut_off(route: Route | None) -> Problem:
    """For a request that is cancelled while its caller waits, which only a stop does."""
    detail = "the server stopped before it had answered (shutdown_timeout)"
    if route is None or route.effect is READS:
        return Problem("not_ready", detail)
    return Problem("outcome_unknown", f"{detail}, and the request may have taken effect")
