"""What is kept of each request: an id, its figures, and a line in the log."""

import logging
import re
import secrets
from itertools import count
from time import perf_counter

from rnnserve.http.exchange import Exchange
from rnnserve.support import logs

log = logging.getLogger(__name__)

REQUEST_ID = b"x-request-id"

_GIVEN_ID = re.compile(rb"[A-Za-z0-9._:=/+-]{1,128}")
_OWN_IDS = map((secrets.token_hex(6).encode() + b"-%x").__mod__, count(1))
_CHANGES = {"create_cell", "put_cell", "upload_weights", "delete_cell"}


def begin(exchange: Exchange) -> bytes:
    """The request's id, which every line that it logs will carry."""
    id = exchange.headers.get(REQUEST_ID)
    if id is None or not _GIVEN_ID.fullmatch(id):
        id = next(_OWN_IDS)
    logs.request_id.set(id)
    return id


def end(exchange: Exchange, method: str, path: str, status: int) -> None:
    seconds, problem = perf_counter() - exchange.arrival, exchange.problem
    exchange.service.metrics.request(exchange.cell, exchange.route, status, seconds)
    if problem is None:
        level = logging.INFO if exchange.route in _CHANGES else logging.DEBUG
    elif problem.code in ("overloaded", "not_ready"):  # they come in floods, and are counted
        level = logging.DEBUG
    else:
        level = logging.ERROR if status >= 500 else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {"method": method, "path": path[:400], "status": status, "ms": round(seconds * 1e3, 3)}
    if exchange.caller.name:
        fields["caller"] = exchange.caller.name
    if problem:
        fields |= {"code": problem.code, "detail": problem.detail[:1000]}
    log.log(level, "request", extra={"fields": fields})
