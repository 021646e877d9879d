"""The two encodings of a message, and its way to and from a model."""

import codecs
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import msgspec
import orjson
from pydantic import BaseModel, ValidationError

from rnnserve.problems import Problem
from rnnserve.wire import tensors

Message = TypeVar("Message", bound=BaseModel)

# What pydantic puts in a field's path to name the member of a union that it tried: a type.
_UNION_MEMBER = re.compile(r"(?:constrained-)?(?:int|float|str)|[a-z-]+\[.*\]|[A-Z][a-z]\w*")


class Encoding(NamedTuple):
    media_type: str
    decode: Callable[[bytes], Any]
    encode: Callable[[Mapping[str, Any]], bytes]


def _decode_json(body: bytes) -> Any:
    try:
        return orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        there = error.doc[error.pos : error.pos + 20]  # shows a NaN for what it is
        raise Problem("malformed_body", f"invalid JSON: {error}, at {there!r}") from None


def _encode_json(message: Mapping[str, Any]) -> bytes:
    return orjson.dumps(message, tensors.to_listable, orjson.OPT_SERIALIZE_NUMPY)


def _decode_msgpack(body: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Problem("malformed_body", f"invalid MessagePack: {error}") from None


_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=tensors.to_map)


def _encode_msgpack(message: Mapping[str, Any]) -> bytes:
    return _MSGPACK_ENCODER.encode(message)


JSON = Encoding("application/json", _decode_json, _encode_json)
MSGPACK = Encoding("application/msgpack", _decode_msgpack, _encode_msgpack)


def validate(model: type[Message], fields: Any, max_nesting: int | None = None) -> Message:
    """No model takes what is nested past `max_nesting`, so only a refused message is measured."""
    try:
        return model.__pydantic_validator__.validate_python(fields)  # type: ignore[no-any-return]
    except ValidationError as error:
        if max_nesting is not None and _nesting(fields) > max_nesting:
            detail = f"the message is nested more than {max_nesting} levels deep (max_nesting)"
            raise Problem("malformed_body", detail) from None
        raise invalid(error.errors(include_url=False)) from None


def _nesting(value: Any) -> int:
    level: list[Iterable[Any]] = [[value]]
    depth = 0
    while level := [
        item.values() if type(item) is dict else item
        for item in chain.from_iterable(level)
        if type(item) in (list, dict)
    ]:
        depth += 1
    return depth


def invalid(faults: Iterable[Mapping[str, Any]]) -> Problem:
    """A refusal that names the fields in pydantic's first few complaints."""
    causes = []
    for fault, _ in zip(faults, range(5), strict=False):
        field = _field(fault)
        cause = fault["msg"].removeprefix("Value error, ")
        causes.append(f"{field:.200}: {cause}" if field else cause)
    return Problem("invalid_request", "; ".join(causes))


def _field(fault: Mapping[str, Any]) -> str:
    path = list(map(str, fault["loc"]))
    given = {0, len(path) - 1} if fault["type"] == "extra_forbidden" else {0}  # the caller's names
    return ".".join(p for i, p in enumerate(path) if i in given or not _UNION_MEMBER.fullmatch(p))


def parse(encoding: Encoding, body: bytes, model: type[Message], max_nesting: int) -> Message:
    """An empty body is a message without fields."""
    return validate(model, encoding.decode(body) if body else {}, max_nesting)


class _Bulk(msgspec.Struct):
    data: memoryview


def is_mostly_bytes(body: bytes) -> bool:
    """Whether MessagePack's large fields are all tensors in bytes, which decode at once."""
    try:
        fields = msgspec.msgpack.decode(body, type=dict[str, msgspec.Raw])
        for field in fields.values():
            if len(field) > 2**16:
                msgspec.msgpack.decode(field, type=_Bulk)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return True
