"""The API's description. Handlers read their own bodies, so their models are declared here."""

from typing import Annotated, Any

from fastapi import FastAPI, Path
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from rnnserve.http.access import PUBLIC
from rnnserve.http.exchange import OCTET_STREAM, PROBLEM_JSON
from rnnserve.wire.encodings import JSON, MSGPACK
from rnnserve.wire.requests import NAME_PATTERN

_SCHEMAS = "#/components/schemas/"
_request_models: dict[str, type[BaseModel]] = {}

FILE: dict[str, Any] = {OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}


def _name(example: str) -> Any:
    return Path(pattern=f"^{NAME_PATTERN}$", openapi_examples={example: {"value": example}})


CellName = Annotated[str, _name("example")]
StreamId = Annotated[str, _name("first")]


def takes(
    model: type[BaseModel] | None, example: object = None, *, file: bool = False
) -> dict[str, Any]:
    """A route's `openapi_extra`, for a body that is this message, a file, or either."""
    content: dict[str, Any] = {}
    if model:
        _request_models[model.__name__] = model
        schema = {"$ref": _SCHEMAS + model.__name__}
        content[JSON.media_type] = {"schema": schema, "example": example}
        content[MSGPACK.media_type] = {"schema": schema}
    return {"requestBody": {"required": True, "content": content | (FILE if file else {})}}


def complete(app: FastAPI, *, needs_key: bool) -> None:
    """Add what FastAPI cannot see: the requests' models, MessagePack, errors and the key."""
    document = app.openapi()  # FastAPI keeps this very object
    models = [(model, "validation") for model in _request_models.values()]
    _, schemas = models_json_schema(models, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    components = document["components"]
    components["schemas"] |= schemas["$defs"]
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values() if not PUBLIC.fullmatch(path) else ():
            if needs_key:
                operation["security"] = [{"key": []}]
            for status, response in operation["responses"].items():
                content = response.get("content", {})
                if status == "default":
                    content[PROBLEM_JSON] = content.popitem()[1]
                elif JSON.media_type in content:
                    content[MSGPACK.media_type] = content[JSON.media_type]
