"""What FastAPI is told of the handlers. They read their own bodies, so it cannot see those."""

from collections.abc import Callable, Container
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from rnnserve.http.request import OCTET_STREAM, HttpRequest
from rnnserve.wire.encodings import JSON, MSGPACK, PROBLEM_JSON
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import ID_PATTERN, NAME_PATTERN

REQUEST = "rnnserve.request"  # the key of the `HttpRequest` in a scope that FastAPI gets

_SCHEMAS = "#/components/schemas/"
_request_models: dict[str, type[BaseModel]] = {}
_descriptions: dict[object, dict[str, Any]] = {}

FILE: dict[str, Any] = {OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}


def _name(pattern: str, example: str) -> Any:
    return Path(pattern=f"^{pattern}$", openapi_examples={example: {"value": example}})


CellName = Annotated[str, _name(NAME_PATTERN, "example")]
StreamId = Annotated[str, _name(ID_PATTERN, "first")]


async def _admitted(fastapi_request: Request) -> HttpRequest:
    request: HttpRequest = fastapi_request.scope[REQUEST]
    # The caller's role was checked for the route that the dispatcher found, and for no other.
    if fastapi_request.scope["route"].name != request.label:
        raise Problem("not_found", f"nothing answers {request.method} {request.path:.200}")
    return request


Admitted = Annotated[HttpRequest, Depends(_admitted)]


def described[Handler](**options: Any) -> Callable[[Handler], Handler]:
    """Gives a handler the options of `FastAPI.add_api_route` that describe its messages."""

    def remember(handler: Handler) -> Handler:
        _descriptions[handler] = options
        return handler

    return remember


def description_of(handler: object) -> dict[str, Any]:
    return _descriptions.get(handler, {})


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


def complete(app: FastAPI, public_paths: Container[str], *, needs_key: bool) -> None:
    """Add what FastAPI cannot see: the requests' models, MessagePack, errors and the key."""
    document = app.openapi()  # FastAPI keeps this very object
    models = [(model, "validation") for model in _request_models.values()]
    _, schemas = models_json_schema(models, ref_template=_SCHEMAS + "{model}")  # type: ignore[arg-type]
    components = document["components"]
    components["schemas"] |= schemas["$defs"]
    if needs_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        if path in public_paths:
            continue
        for operation in operations.values():
            if needs_key:
                operation["security"] = [{"key": []}]
            for status, response in operation["responses"].items():
                content = response.get("content", {})
                if status == "default":
                    content[PROBLEM_JSON] = content.popitem()[1]
                elif JSON.media_type in content:
                    content[MSGPACK.media_type] = content[JSON.media_type]
