"""The protocol's routes. Its own specification describes them, so /docs leaves them out."""

from typing import Any

import numpy as np
from fastapi import Request, Response

from rnnserve.http.reply import Reply
from rnnserve.http.request import JSON_LENGTH, OCTET_STREAM
from rnnserve.http.routes import health
from rnnserve.http.routes.openapi import Admitted, CellName
from rnnserve.http.v2 import calls, compression, messages
from rnnserve.http.v2.messages import DATATYPE_OF, VERSION
from rnnserve.models.signature import Port, signature
from rnnserve.streams.lifecycle import why_cannot_stream
from rnnserve.support.problems import Problem
from rnnserve.wire.encodings import JSON

_PLATFORM = "rnnserve"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters"]
_EXTENSIONS += ["sequence", "sequence(string_id)"]


def _reply(message: Any) -> Reply:
    return Reply(JSON.encode(message), JSON.media_type)


def _datatype(port: Port) -> str:
    return DATATYPE_OF[np.dtype(port.dtype)]


async def server_metadata(fastapi_request: Request) -> Response:
    release = fastapi_request.app.version
    return _reply({"name": _PLATFORM, "version": release, "extensions": _EXTENSIONS})


async def server_live() -> Response:
    return _reply({"live": True})


async def server_ready(request: Admitted) -> Response:
    await health.ready(request)
    return _reply({"live": True, "ready": True})


async def repository_index(request: Admitted) -> Response:
    message = JSON.decode(await request.body(limit=4096) or b"{}")
    only_ready = message.get("ready", False) if type(message) is dict else None
    if type(only_ready) is not bool:
        raise Problem("invalid_request", 'expected no body, or one such as {"ready": true}')
    ready, waiting = {"state": "READY"}, {"state": "UNAVAILABLE", "reason": "it has no weights"}
    return _reply(
        [
            {"name": cell["name"], "version": VERSION} | (ready if cell["version"] else waiting)
            for cell in await request.service.catalogue.show_all()
            if cell["version"] or not only_ready
        ]
    )


async def model_ready(request: Admitted, name: CellName) -> Response:
    await request.service.catalogue.current(name)
    return _reply({"name": name, "ready": True})


async def model_metadata(request: Admitted, name: CellName) -> Response:
    inputs, outputs = (
        [{"name": n, "datatype": _datatype(port), "shape": port.shape} for n, port in ports.items()]
        for ports in signature(await request.service.catalogue.outline(name))
    )
    metadata = {"name": name, "versions": [VERSION], "platform": _PLATFORM}
    return _reply(metadata | {"inputs": inputs, "outputs": outputs})


async def model_config(request: Admitted, name: CellName) -> Response:
    """Triton's ModelConfig. With a `max_batch_size` of 0, `dims` is the whole shape."""
    cell = await request.service.catalogue.outline(name)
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
        idle = round(request.service.settings.stream_ttl * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    return _reply(config)


async def infer(request: Admitted, name: CellName) -> Response:
    """Clients send any Content-Type or none, so it is ignored."""
    service = request.service
    body = await compression.read_body(request)
    call = await messages.decode(service.offload, body, request.headers.get(JSON_LENGTH))
    results = await calls.run(service, name, call, request.caller)
    body, json_length = await messages.encode(service.offload, name, call, results)
    body, coding = await compression.compressed(request, body)
    reply = request.reply_with(body, JSON.media_type if json_length is None else OCTET_STREAM)
    if json_length is not None:
        reply.raw_headers.append((JSON_LENGTH, b"%d" % json_length))
    if coding:
        reply.raw_headers.append((b"content-encoding", coding))
    return reply
