"""The protocol's routes. Its own specification describes them, so /docs leaves them out."""

from typing import Any

import numpy as np
from fastapi import Request, Response

from rnncell import TensorSpec
from rnnserve.http.reply import Reply
from rnnserve.http.request import JSON_LENGTH, OCTET_STREAM
from rnnserve.http.routes import health
from rnnserve.http.routes.openapi import Admitted, CellName
from rnnserve.http.v2 import calls, compression, messages
from rnnserve.http.v2.messages import DATATYPE_OF, VERSION
from rnnserve.models.served import stream_refusal
from rnnserve.wire.encodings import JSON, MSGPACK
from rnnserve.wire.problems import Problem

_ANY_SIZE = -1
_PLATFORM = "rnnserve"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters"]
_EXTENSIONS += ["sequence", "sequence(string_id)"]


def _reply(message: Any) -> Reply:
    return Reply(JSON.encode(message), JSON.media_type)


def _datatype(spec: TensorSpec) -> str:
    return DATATYPE_OF[np.dtype(spec.dtype)]


def _dims(spec: TensorSpec) -> list[int]:
    return [size if isinstance(size, int) else _ANY_SIZE for size in spec.shape]


def _as_metadata(name: str, spec: TensorSpec) -> dict[str, Any]:
    return {"name": name, "datatype": _datatype(spec), "shape": _dims(spec)}


def _as_config(name: str, spec: TensorSpec) -> dict[str, Any]:
    config: dict[str, Any] = {"name": name, "data_type": f"TYPE_{_datatype(spec)}"}
    config["dims"] = _dims(spec)
    if spec.is_optional:
        config["optional"] = True
    return config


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
    ready = {"state": "READY"}
    waiting = {"state": "UNAVAILABLE", "reason": "it has no weights"}
    async with request.service.offload.query(request.caller.name):
        cells = await request.service.catalogue.show_all()
    return _reply(
        [
            {"name": cell["name"], "version": VERSION} | (ready if cell["version"] else waiting)
            for cell in cells
            if cell["version"] or not only_ready
        ]
    )


async def model_ready(request: Admitted, name: CellName) -> Response:
    await request.service.catalogue.current(name)
    return _reply({"name": name, "ready": True})


async def model_metadata(request: Admitted, name: CellName) -> Response:
    signature = (await request.service.catalogue.outline(name)).signature
    return _reply(
        {
            "name": name,
            "versions": [VERSION],
            "platform": _PLATFORM,
            "inputs": [_as_metadata(*each) for each in signature.inputs.items()],
            "outputs": [_as_metadata(*each) for each in signature.outputs.items()],
        }
    )


async def model_config(request: Admitted, name: CellName) -> Response:
    """Triton's ModelConfig. With a `max_batch_size` of 0, `dims` is the whole shape."""
    model = await request.service.catalogue.interface(name)
    config = {
        "name": name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": [_as_config(*each) for each in model.signature.inputs.items()],
        "output": [_as_config(*each) for each in model.signature.outputs.items()],
    }
    if stream_refusal(model) is None:
        idle = round(request.service.settings.stream_ttl * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    return _reply(config)


async def infer(request: Admitted, name: CellName) -> Response:
    """Clients send any Content-Type or none, so it is ignored."""
    service = request.service
    requester = request.requester
    data = await compression.read_body(request)
    call = await messages.decode(
        service.messages, requester, data, request.headers.get(JSON_LENGTH)
    )
    requester.encoding = MSGPACK if call.wants_only_bytes else JSON  # by the memory that it takes
    result = await calls.run(service, name, call, requester)
    body, json_length = await messages.encode(service.messages, requester, name, call, result)
    body, coding = await compression.compressed(request, body)
    reply = request.reply_with(body, JSON.media_type if json_length is None else OCTET_STREAM)
    if json_length is not None:
        reply.raw_headers.append((JSON_LENGTH, b"%d" % json_length))
    if coding:
        reply.raw_headers.append((b"content-encoding", coding))
    return reply
