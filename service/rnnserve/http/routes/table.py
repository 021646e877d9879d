"""Every route, and all that is known of it. FastAPI's routes and the fast path come from here."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rnnserve.http import websocket
from rnnserve.http.access import ADMIN, INFERENCE, PUBLIC, Role
from rnnserve.http.console import routes as console
from rnnserve.http.routes import browsers, cells, generation, health, inference, streams
from rnnserve.http.sockets import live
from rnnserve.http.v2 import routes as v2
from rnnserve.http.v2.messages import VERSION


class Effect(Enum):
    """What a request changes, and so what it means to cut it off."""

    READS = auto()  # nothing: it ends when its caller hangs up, and is safe to repeat
    MOVES = auto()  # a stream: it ends when its caller hangs up, and may have taken effect
    COMMITS = auto()  # it is finished even if its caller hangs up


READS, MOVES, COMMITS = Effect


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]] | None  # None where FastAPI brings its own
    label: str  # its `route` in the metrics, and its id in the OpenAPI document
    role: Role
    effect: Effect
    audit: bool = False  # a success is logged at the level `info`
    # FastAPI's routing costs more than a step does, so a fast route goes around it. Its handler
    # takes only the request and the names in the path.
    fast: bool = False


ASSETS = "/docs/assets"

_CELLS = "/v1/cells"
_CELL = "/v1/cells/{name}"
_STREAM = "/v1/cells/{name}/streams/{id}"


def _of_v2_model(model: str) -> list[Route]:
    return [
        Route("GET", model, v2.model_metadata, "model_metadata", INFERENCE, READS),
        Route("GET", f"{model}/ready", v2.model_ready, "model_ready", INFERENCE, READS),
        Route("GET", f"{model}/config", v2.model_config, "model_config", INFERENCE, READS),
        Route("POST", f"{model}/infer", v2.infer, "infer", INFERENCE, MOVES, fast=True),
    ]


# fmt: off
# The sections of /docs, in the order in which their examples run.
SECTIONS = {
    "cells": [
        Route("POST", _CELLS, cells.create_cell, "create_cell", ADMIN, COMMITS, audit=True),
        Route("PUT", f"{_CELL}/weights", cells.upload_weights, "upload_weights", ADMIN, COMMITS,
              audit=True),
        Route("GET", f"{_CELL}/weights", cells.download_weights, "download_weights", ADMIN, READS),
        Route("PUT", _CELL, cells.put_cell, "put_cell", ADMIN, COMMITS, audit=True),
        Route("GET", _CELLS, cells.list_cells, "list_cells", INFERENCE, READS),
        Route("GET", _CELL, cells.show_cell, "show_cell", INFERENCE, READS),
        Route("GET", f"{_CELL}/layouts", cells.list_layouts, "list_layouts", INFERENCE, READS),
        Route("GET", f"{_CELL}/layouts/{{tensor:path}}", cells.show_layout, "show_layout",
              INFERENCE, READS),
    ],
    "inference": [
        Route("POST", f"{_CELL}/forward", inference.forward, "forward", INFERENCE, READS,
              fast=True),
        Route("POST", f"{_CELL}/backward", inference.backward, "backward", ADMIN, READS, fast=True),
    ],
    "streams": [
        Route("PUT", _STREAM, streams.open_stream, "open_stream", INFERENCE, MOVES, fast=True),
        Route("POST", f"{_STREAM}/step", streams.step, "step", INFERENCE, MOVES, fast=True),
        Route("POST", f"{_CELL}/step", streams.step_many, "step_many", INFERENCE, MOVES, fast=True),
        Route("GET", f"{_CELL}/streams", streams.list_streams, "list_streams", INFERENCE, READS),
        Route("GET", _STREAM, streams.read_stream, "read_stream", INFERENCE, READS),
        Route("POST", f"{_STREAM}/migrate", streams.migrate_stream, "migrate_stream", ADMIN,
              COMMITS, audit=True),
        Route("POST", f"{_CELL}/migrate", streams.migrate_all, "migrate_all", ADMIN, COMMITS,
              audit=True),
    ],
    "generation": [
        Route("POST", f"{_CELL}/generate", generation.from_prompt, "generate", INFERENCE, READS,
              fast=True),
        Route("POST", f"{_STREAM}/generate", generation.from_stream, "stream_generate", INFERENCE,
              READS, fast=True),
    ],
    "browsers": [
        Route("GET", f"{_CELL}/live", browsers.show_live, "show_live", INFERENCE, READS),
        Route("POST", "/v1/tokens", browsers.create_token, "create_token", INFERENCE, READS),
    ],
    "closing streams": [
        Route("DELETE", _STREAM, streams.close_stream, "close_stream", INFERENCE, COMMITS),
    ],
    "releases": [
        Route("POST", f"{_CELL}/rollback", cells.roll_back, "rollback", ADMIN, COMMITS, audit=True),
    ],
    "destroying cells": [
        Route("DELETE", _CELL, cells.delete_cell, "delete_cell", ADMIN, COMMITS, audit=True),
    ],
    "health": [
        Route("GET", "/healthz", health.live, "live", PUBLIC, READS),
        Route("GET", "/readyz", health.ready, "ready", PUBLIC, READS),
        Route("GET", "/metrics", health.metrics, "metrics", INFERENCE, READS),
        Route("GET", "/v1/status", health.status, "status", INFERENCE, READS),
    ],
}

# Not on /docs. /v2 has a specification of its own.
UNLISTED = [
    Route("WEBSOCKET", f"{_CELL}/ws", websocket.open_socket, "open_socket", INFERENCE, MOVES,
          fast=True),
    Route("WEBSOCKET", f"{_CELL}/live", live.open_live, "open_live", INFERENCE, MOVES, fast=True),
    Route("GET", "/", console.home, "console", PUBLIC, READS),
    Route("GET", "/console/setup", console.setup, "console", PUBLIC, READS),
    Route("GET", "/console/caller", console.caller, "console", INFERENCE, READS),
    Route("GET", "/console/{file:path}", console.static_file, "console", PUBLIC, READS),
    Route("GET", "/rnnserve.js", browsers.module, "module", PUBLIC, READS),
    Route("GET", "/docs", None, "docs", PUBLIC, READS),
    Route("GET", f"{ASSETS}/{{file}}", None, "docs", PUBLIC, READS),
    Route("GET", "/openapi.json", None, "openapi", PUBLIC, READS),
    Route("GET", "/v2", v2.server_metadata, "server_metadata", INFERENCE, READS),
    Route("GET", "/v2/health/live", v2.server_live, "server_live", PUBLIC, READS),
    Route("GET", "/v2/health/ready", v2.server_ready, "server_ready", PUBLIC, READS),
    Route("POST", "/v2/repository/index", v2.repository_index, "repository_index", INFERENCE,
          READS),
    *_of_v2_model("/v2/models/{name}"),
    *_of_v2_model(f"/v2/models/{{name}}/versions/{VERSION}"),
]
# fmt: on

ROUTES = [route for section in SECTIONS.values() for route in section] + UNLISTED
