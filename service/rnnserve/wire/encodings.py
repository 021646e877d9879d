"""The two encodings of a message, and its way to and from a model."""

import codecs
import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import orjson
from pydantic import BaseModel, ValidationError

from rnnserve.wire import tensors
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import MAX_FIELDS, MAX_TENSORS, StrictMessage

Piece = bytes | memoryview

PROBLEM_JSON = "application/problem+json"

# What pydantic puts in a field's path to name the member of a union that it tried: a type.
_UNION_MEMBER = re.compile(r"(?:constrained-)?(?:int|float|str)|[a-z-]+\[.*\]|[A-Z][a-z]\w*")


class Encoding(NamedTuple):
    media_type: str
    decode: Callable[[bytes], Any]
    encode: Callable[[Mapping[str, Any]], bytes]
    bytes_per_value: int  # that encoding a number may take: its longest form, and one copy of that


def _decode_json(body: bytes) -> Any:
    try:
        return orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        there = error.doc[error.pos : error.pos + 20]  # shows a NaN for what it is
        raise Problem("malformed_body", f"invalid JSON: {error}, at {there!r}") from None


def _encode_json(message: Any) -> bytes:
    return orjson.dumps(message, tensors.to_listable, orjson.OPT_SERIALIZE_NUMPY)


def json_pieces(value: Any, most_values: int) -> Iterator[bytes]:
    """The text of a message, or of a part of one, with a bounded number of values in each piece."""
    if (count := tensors.values_in([value])) <= most_values:
        yield _encode_json(value)
    elif type(value) is dict:
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + _encode_json(name) + b":"
            yield from json_pieces(member, most_values)
        yield b"}"
    elif isinstance(value, tensors.Quantized):
        yield from json_pieces(value.values, most_values)
    elif 0 in value.shape[:-1]:  # the later axes do not show, and must not shorten the pieces
        yield from json_pieces(value.reshape(value.shape[: value.shape.index(0) + 1]), most_values)
    else:
        rows = most_values * len(value) // count
        for start in range(0, len(value), rows or 1):
            yield b"," if start else b"["
            if rows:
                yield _encode_json(value[start : start + rows])[1:-1]
            else:
                yield from json_pieces(value[start], most_values)
        yield b"]"


def _decode_msgpack(body: bytes) -> Any:
    try:
        return msgspec.msgpack.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Problem("malformed_body", f"invalid MessagePack: {error}") from None


_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=tensors.to_map)
# The first bytes of a map and of binary data whose lengths follow in four bytes.
_MSGPACK_MAP = b"\xdf"
_MSGPACK_BINARY = b"\xc6"


def _encode_msgpack(message: Mapping[str, Any]) -> bytes:
    return _MSGPACK_ENCODER.encode(message)


def msgpack_pieces(value: Any, most_values: int) -> Iterator[Piece]:
    """A message, or a part of one. A tensor of over `most_values` gives a view of its data."""
    if isinstance(value, memoryview):
        yield _MSGPACK_BINARY + len(value).to_bytes(4)
        yield value
    elif type(value) is dict:
        yield _MSGPACK_MAP + len(value).to_bytes(4)
        for name, member in value.items():
            yield _MSGPACK_ENCODER.encode(name)
            yield from msgpack_pieces(member, most_values)
    elif tensors.values_in([value]) > most_values:
        yield from msgpack_pieces(tensors.to_map(value), most_values)
    else:
        yield _MSGPACK_ENCODER.encode(value)


JSON = Encoding("application/json", _decode_json, _encode_json, bytes_per_value=32)
MSGPACK = Encoding("application/msgpack", _decode_msgpack, _encode_msgpack, bytes_per_value=8)


def validate[Message: BaseModel](
    model: type[Message], fields: Any, max_nesting: int | None = None
) -> Message:
    """No model takes what is nested past `max_nesting`, so only a refused message is measured."""
    if type(fields) is dict:
        _check_widths(model, fields)
    try:
        return model.__pydantic_validator__.validate_python(fields)  # type: ignore[no-any-return]
    except ValidationError as error:
        if max_nesting is not None and _is_deeper(fields, max_nesting):
            detail = f"the message is nested more than {max_nesting} levels deep (max_nesting)"
            raise Problem("malformed_body", detail) from None
        raise invalid(error.errors(include_url=False)) from None


def _check_widths(model: type[BaseModel], fields: dict[Any, Any]) -> None:
    """pydantic checks every entry of a map, and lists every fault, before it counts them."""
    if len(fields) > MAX_FIELDS and issubclass(model, StrictMessage):
        detail = f"a message has at most {MAX_FIELDS} fields, got {len(fields)}"
        raise Problem("invalid_request", detail)
    for name, field in fields.items():
        if type(field) is dict and len(field) > MAX_TENSORS:
            detail = f"{name!s:.200}: a map has at most {MAX_TENSORS} entries, got {len(field)}"
            raise Problem("invalid_request", detail)


def _is_deeper(value: Any, levels: int) -> bool:
    members = [value]
    for _ in range(levels + 1):
        members = gc.get_referents(*members)  # of the lists and maps, far faster than a loop
    return bool(members)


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
    ends_in_name = fault["type"] == "extra_forbidden" or path[:1] == ["inputs"]
    given = {0, len(path) - 1} if ends_in_name else {0}  # the caller's names
    return ".".join(p for i, p in enumerate(path) if i in given or not _UNION_MEMBER.fullmatch(p))


def parse[Message: BaseModel](
    encoding: Encoding, body: bytes, model: type[Message], max_nesting: int
) -> Message:
    """An empty body is a message without fields."""
    return validate(model, encoding.decode(body) if body else {}, max_nesting)
