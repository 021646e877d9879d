"""Models, and the weights and layouts of those that are cells."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Path, Query, Response
from pydantic import BaseModel, SkipValidation

from rnncell import Descriptor
from rnncell.graphs.audio.shipped import SHIPPED_DESCRIPTORS
from rnnserve.http.request import OCTET_STREAM, HttpRequest
from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import FILE, Admitted, CellName, described, takes
from rnnserve.models import archives, arrays, layouts
from rnnserve.models.kinds import outline_of
from rnnserve.models.served import as_cell
from rnnserve.support.settings import MIB
from rnnserve.wire import encodings, replies
from rnnserve.wire.encodings import JSON, MSGPACK
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import Name, NamedWeights, Naming, Rollback

Size = Annotated[int | None, Query(ge=0, le=2**24)]
DescriptorText = Annotated[str | None, Query(description="For a graph: JSON, or a shipped name.")]
TensorName = Annotated[str, Path(openapi_examples={"w": {"value": "w"}})]


class NewCell(Descriptor):
    """A descriptor's fields, and a name, which is made up if it is absent."""

    name: SkipValidation[Name | None] = None  # its faults are not the descriptor's


class _Named(BaseModel):
    name: Name | None


def _file_limit(request: HttpRequest) -> int:
    return 2 * request.service.settings.max_weight_bytes + MIB  # float64, and a header


def _descriptor_fields(text: str) -> dict[str, Any]:
    if text in SHIPPED_DESCRIPTORS:
        return SHIPPED_DESCRIPTORS[text].stated_fields()
    try:
        fields = JSON.decode(text.encode())
    except Problem as problem:
        detail = f"descriptor: {problem}. The shipped ones are {', '.join(SHIPPED_DESCRIPTORS)}"
        raise Problem("invalid_descriptor", detail) from None
    if not isinstance(fields, dict):
        raise Problem("invalid_descriptor", f"descriptor must be a JSON object, got {text!r:.80}")
    return fields


async def _read_weights(request: HttpRequest, size: int) -> Mapping[str, Any]:
    """From a body that is no longer than weights of `size` bytes could make it."""
    service = request.service
    file_limit = min(3 * size + MIB, _file_limit(request))  # float64, with PyTorch's two biases
    message_limit = min(24 * size + MIB, service.settings.max_body_bytes)  # indented JSON
    if request.sent:
        body = await request.body(message_limit)
    elif b"content-type" in request.headers:
        body = await request.body(file_limit)
        return await asyncio.to_thread(archives.read, body, file_limit)
    else:
        body = await request.body(max(file_limit, message_limit))
        if archives.is_binary(body) or len(body) > message_limit:
            return await asyncio.to_thread(archives.read, body, file_limit)
    return (await request.parse(body, NamedWeights)).root


@described(
    status_code=201,
    response_model=replies.CellInfo,
    openapi_extra=takes(NewCell, examples.NEW_CELL),
)
async def create_cell(request: Admitted) -> Response:
    """Create a cell, which serves once it has weights."""
    try:
        fields = dict(await request.read(NewCell))
    except Problem as problem:
        if problem.code != "invalid_request":
            raise
        raise Problem("invalid_descriptor", problem.detail) from None
    given = encodings.validate(_Named, {"name": fields.pop("name")})
    name = given.name or f"cell-{secrets.token_hex(6)}"
    reply = await request.reply(
        await request.service.releases.create(name, Descriptor(**fields)), 201
    )
    reply.headers["location"] = f"/v1/cells/{name}"
    return reply


@described(
    response_model=replies.CellInfo,
    openapi_extra=takes(NamedWeights, examples.WEIGHTS, file=True),
)
async def upload_weights(request: Admitted, name: CellName) -> Response:
    """Replace all weights, from a message, safetensors or npz. Open streams keep theirs."""
    service = request.service
    cell = as_cell(await service.catalogue.interface(name), "weights to set")
    tensors = await _read_weights(request, outline_of(cell).weight_bytes)
    weights = {key: arrays.for_engine(tensor) for key, tensor in tensors.items()}
    info = await service.releases.set_weights(name, weights, request.caller.name)
    return await request.reply(info)


@described(response_model=NamedWeights, responses={200: {"content": FILE}})
async def download_weights(
    request: Admitted,
    name: CellName,
    naming: Naming = "native",
    format: archives.Format | None = None,
) -> Response:
    """The weights as safetensors, unless `format` or `Accept` asks otherwise."""
    served = await request.service.catalogue.current(name)
    cell = as_cell(served.model, "weights to download")
    as_message = format is None and request.accepted
    encoding = request.requester.encoding if as_message else MSGPACK  # as large as a file
    size = served.outline.weight_bytes
    await request.memory.add(size + arrays.reply_bytes(size // 4, encoding))
    weights = await asyncio.to_thread(cell.weights, naming)
    if as_message:
        reply = await request.reply(weights)
    else:
        file = await asyncio.to_thread(archives.write, weights, format or "safetensors")
        reply = request.reply_with(file, OCTET_STREAM)
    reply.headers["etag"] = f'W/"{served.version}"'
    return reply


@described(
    response_model=replies.CellInfo,
    responses={201: {"model": replies.CellInfo}},
    openapi_extra=takes(None, file=True),
)
async def put_cell(
    request: Admitted, name: CellName, descriptor: DescriptorText = None, graph: bool = False
) -> Response:
    """Create or replace a model from a saved one, or from an ONNX file without external data.

    An ONNX file becomes a cell if it is one, unless `graph` or the descriptor asks for a graph.
    """
    fields = None if descriptor is None else _descriptor_fields(descriptor)
    data = await request.body(_file_limit(request))
    releases = request.service.releases
    info, is_new = await releases.put(name, data, fields, graph, request.caller.name)
    return await request.reply(info, 201 if is_new else 200)


@described(response_model=replies.CellInfo, openapi_extra=takes(Rollback, examples.ROLLBACK))
async def roll_back(request: Admitted, name: CellName) -> Response:
    """Make the version before the current one current, or the one that is named."""
    message = await request.read(Rollback)
    releases = request.service.releases
    return await request.reply(await releases.roll_back(name, message.version, request.caller.name))


@described(response_model=replies.CellList)
async def list_cells(request: Admitted) -> Response:
    async with request.service.offload.query(request.caller.name):
        return await request.reply({"cells": await request.service.catalogue.show_all()})


@described(response_model=replies.CellInfo)
async def show_cell(request: Admitted, name: CellName) -> Response:
    return await request.reply(await request.service.catalogue.show(name))


@described(response_model=replies.Layouts)
async def list_layouts(
    request: Admitted, name: CellName, steps: Size = None, batch: Size = None
) -> Response:
    """Every tensor's layout. Sequences, states and memory sizes need `steps` and `batch`."""
    cell = as_cell(await request.service.catalogue.interface(name), "layouts")
    async with request.service.offload.query(request.caller.name):
        reply = await asyncio.to_thread(layouts.describe_all, cell, steps, batch)
    return await request.reply(reply)


@described(response_model=replies.LayoutInfo)
async def show_layout(
    request: Admitted, name: CellName, tensor: TensorName, steps: Size = None, batch: Size = None
) -> Response:
    cell = as_cell(await request.service.catalogue.interface(name), "layouts")
    async with request.service.offload.query(request.caller.name):
        reply = await asyncio.to_thread(layouts.describe, cell, tensor, steps, batch)
    return await request.reply(reply)


@described(status_code=204)
async def delete_cell(request: Admitted, name: CellName) -> None:
    """Destroy the model and end its streams."""
    await request.service.releases.delete(name)
