"""The protocol's routes. Its own specification describes them, so /docs leaves them out."""

from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from rnnserve.http.exchange import JSON_LENGTH, OCTET_STREAM, Admitted, Reply
from rnnserve.http.openapi import CellName
from rnnserve.http.routes import health
from rnnserve.http.v2 import calls, compression, messages
from rnnserve.http.v2.messages import DATATYPE_OF, VERSION
from rnnserve.models.signature import Port, signature
from rnnserve.streams.lifecycle import why_cannot_stream
from rnnserve.support.problems import Problem
from rnnserve.wire.encodings import JSON

router = APIRouter(prefix="/v2", include_in_schema=False)
_model = APIRouter()

_PLATFORM = "rnnserve"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters"]
_EXTENSIONS += ["sequence", "sequence(string_id)"]


def _reply(message: Any) -> Reply:
    return Reply(JSON.encode(message), JSON.media_type)


def _datatype(port: Port) -> str:
    return DATATYPE_OF[np.dtype(port.dtype)]


@router.get("")
async def server_metadata(request: Request) -> Response:
    return _reply({"name": _PLATFORM, "version": request.app.version, "extensions": _EXTENSIONS})


@router.get("/health/live")
async def server_live() -> Response:
    return _reply({"live": True})


@router.get("/health/ready")
async def server_ready(exchange: Admitted) -> Response:
    await health.ready(exchange)
    return _reply({"live": True, "ready": True})


@router.post("/repository/index")
async def repository_index(exchange: Admitted) -> Response:
    request = JSON.decode(await exchange.body(limit=4096) or b"{}")
    if type(request) is not dict or type(only_ready := request.get("ready", False)) is not bool:
        raise Problem("invalid_request", 'expected no body, or one such as {"ready": true}')
    ready, waiting = {"state": "READY"}, {"state": "UNAVAILABLE", "reason": "it has no weights"}
    return _reply(
        [
            {"name": cell["name"], "version": VERSION} | (ready if cell["version"] else waiting)
            for cell in await exchange.service.catalogue.show_all()
            if cell["version"] or not only_ready
        ]
    )


@_model.get("/ready")
async def model_ready(exchange: Admitted, name: CellName) -> Response:
    await exchange.service.catalogue.current(name)
    return _reply({"name": name, "ready": True})


@_model.get("")
async def model_metadata(exchange: Admitted, name: CellName) -> Response:
    inputs, outputs = (
        [{"name": n, "datatype": _datatype(port), "shape": port.shape} for n, port in ports.items()]
        for ports in signature(await exchange.service.catalogue.outline(name))
    )
    metadata = {"name": name, "versions": [VERSION], "platform": _PLATFORM}
    return _reply(metadata | {"inputs": inputs, "outputs": outputs})


@_model.get("/config")
async def model_config(exchange: Admitted, name: CellName) -> Response:
    """Triton's ModelConfig. With a `max_batch_size` of 0, `dims` is the whole shape."""
    cell = await exchange.service.catalogue.outline(name)
    inputs, outputs = (
        [
            {"name": n, "data_type": f"TYPE_{_datatype(port)}", "dims": port.shape}
            | ({"optional": True} if port.is_optional else {})
            for n, port in ports.items()
        ]
        for ports in signature(cell)
    )
    config = {"name": name, "platform": _PLATFORM, "backend": _PLATFORM, "max_batch_size": 0}
    config |= {"input": inputs, "output": outputs}
    if not why_cannot_stream(cell.descriptor):
        idle = round(exchange.service.settings.stream_ttl * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    return _reply(config)


@_model.post("/infer")
async def infer(exchange: Admitted, name: CellName) -> Response:
    """Clients send any Content-Type or none, so it is ignored."""
    service = exchange.service
    body = await compression.read_body(exchange)
    call = await messages.decode(service.offload, body, exchange.headers.get(JSON_LENGTH))
    results = await calls.run(service, name, call, exchange.caller)
    body, json_length = await messages.encode(service.offload, name, call, results)
    body, coding = await compression.compressed(exchange, body)
    reply = Reply(body, JSON.media_type if json_length is None else OCTET_STREAM)
    if json_length is not None:
        reply.raw_headers.append((JSON_LENGTH, b"%d" % json_length))
    if coding:
        reply.raw_headers.append((b"content-encoding", coding))
    return reply


router.include_router(_model, prefix="/models/{name}")
router.include_router(_model, prefix=f"/models/{{name}}/versions/{VERSION}")
