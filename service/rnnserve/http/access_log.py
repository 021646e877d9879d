"""What is kept of each request: an id, its figures in the metrics, and a line in the log."""

import logging
import re
import secrets
from itertools import count
from time import perf_counter

from rnnserve.http.request import HttpRequest
from rnnserve.support import logs

log = logging.getLogger(__name__)

REQUEST_ID = b"x-request-id"

_GIVEN_ID = re.compile(rb"[A-Za-z0-9._:=/+-]{1,128}")
_ID_PREFIX = secrets.token_hex(6).encode()
_numbers = count(1)

_FLOODS = {"overloaded", "not_ready"}  # refusals that are counted, and logged only at `debug`

# A client's error may quote its headers, query or body. The details of these quote only its path.
_LOGGED_DETAILS = {
    "unauthorized",
    "not_found",
    "method_not_allowed",
    "no_weights",
    "body_too_large",
    "too_many_streams",
}


def begin(request: HttpRequest) -> tuple[bytes, bytes]:
    """The header with the request's id, which every line that it logs will carry."""
    id = request.headers.get(REQUEST_ID)
    if id is None or not _GIVEN_ID.fullmatch(id):
        id = b"%s-%x" % (_ID_PREFIX, next(_numbers))
    logs.request_id.set(id)
    return REQUEST_ID, id


def end(request: HttpRequest, status: int) -> None:
    request.status = status
    seconds = perf_counter() - request.arrival
    request.service.metrics.request(request.cell, request.label, status, seconds)

    problem = request.problem
    if problem is None:
        level = logging.INFO if request.is_audited else logging.DEBUG
    elif problem.code in _FLOODS:
        level = logging.DEBUG
    else:
        level = logging.ERROR if status >= 500 else logging.INFO
    if not log.isEnabledFor(level):
        return

    fields = {
        "method": "GET" if request.method == "WEBSOCKET" else request.method,
        "path": request.path[:400],
        "status": status,
        "ms": round(seconds * 1e3, 3),
    }
    if request.caller.name:
        fields["caller"] = request.caller.name
    if problem is not None:
        fields["code"] = problem.code
        if status >= 500 or problem.code in _LOGGED_DETAILS:
            fields["detail"] = problem.detail[:1000]
    log.log(level, "request", extra={"fields": fields})
