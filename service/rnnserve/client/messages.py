"""Turns a caller's values into messages, and replies into results."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnserve.client.errors import Invalid
from rnnserve.wire import tensors
from rnnserve.wire.requests import ID_PATTERN, NAME_PATTERN
from rnnserve.wire.tensors import DTYPES, Array, Quantized

Message = dict[str, Any]
OutputDType = str | Mapping[str, Any] | None

_NAME = re.compile(NAME_PATTERN)
_ID = re.compile(ID_PATTERN)
_SENT_AS_THEY_ARE = set(DTYPES.values()) - {DTYPES["float64"], DTYPES["bool"]}


@dataclass(slots=True, eq=False)
class ForwardResult:
    """A tensor is None where the reply has none. `out` is `y` where there are no output layers.

    `outputs` has the tensors by the model's own names. A graph has only that and `out`.
    """

    y: Any
    out: Any
    h_n: Any
    c_n: Any
    gates: dict[str, Array]
    version: str
    outputs: dict[str, Array]


@dataclass(slots=True, eq=False)
class BackwardResult:
    """A tensor is None, and `weights` empty, where the kind or the cell has none."""

    dx: Any
    dh0: Any
    dc0: Any
    dattention: Any
    weights: dict[str, Array]
    version: str


class State(NamedTuple):
    """A stream's state. Each tensor is (layers, width). Only an LSTM has `c`."""

    h: Array
    c: Array | None


def path(cell: str, *rest: str) -> str:
    """A cell's path. Names are checked, since "a/weights" or ".." would reach another route."""
    for name in cell, *rest:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise Invalid(f"names must match {NAME_PATTERN}, got {name!r:.200}")
    return "/".join(("/v1/cells", cell, *rest))


def stream_path(cell: str, id: str) -> str:
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise Invalid(f"ids must match {ID_PATTERN}, got {id!r:.200}")
    return f"{path(cell, 'streams')}/{id}"


def given(**fields: object) -> Message:
    """The fields that are not None, with numpy's scalars as plain numbers."""
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in fields.items()
        if value is not None
    }


def arrays(**values: object) -> Message:
    """The values that are not None, as tensors that a message can hold."""
    return {name: as_tensor(name, value) for name, value in values.items() if value is not None}


def tensor_map(**maps: Mapping[str, object] | None) -> Message:
    """The maps that are not None, with tensors that a message can hold."""
    return {
        field: {name: _as_frames(name, value) for name, value in tensors.items()}
        for field, tensors in maps.items()
        if tensors is not None
    }


def _as_frames(name: str, value: object) -> Array | Quantized:
    """Streams compute in float32, and take a truth value as 1 or 0."""
    if isinstance(value, Quantized):
        return as_tensor(name, value)
    array = _as_array(name, value)
    return as_tensor(name, array.astype(np.uint8) if array.dtype.kind == "b" else array)


def as_tensor(name: str, value: object) -> Array | Quantized:
    if isinstance(value, Quantized):
        return Quantized(np.asarray(value.values), float(value.scale), float(value.shift))
    array = _as_array(name, value)
    if array.dtype in _SENT_AS_THEY_ARE:
        return array
    if array.dtype.kind not in "fiu":
        raise Invalid(f"{name} must hold real numbers, got {array.dtype.name}")
    with np.errstate(over="ignore"):  # the server refuses what became infinite
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


def as_exact_tensor(name: str, value: object) -> Array | Quantized:
    """For an input that may be of any type, so float64 and booleans stay as they are."""
    array = value if isinstance(value, Quantized) else _as_array(name, value)
    if isinstance(array, np.ndarray) and array.dtype.char in "d?":
        return array.astype(array.dtype.char, copy=False)  # in this machine's byte order
    return as_tensor(name, array)


def _as_array(name: str, value: object) -> Array:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise Invalid(f"{name} is not an array of numbers: {error}") from None


def readable(output_dtype: OutputDType) -> OutputDType:
    """Checked before a request is sent, so that no stream moves for a reply that is lost."""
    if output_dtype == "bfloat16" and "bfloat16" not in DTYPES:
        raise Invalid("bfloat16 needs ml-dtypes: pip install ml-dtypes")
    return output_dtype


def tensor(fields: Message | None) -> Any:
    """A reply's tensor, in memory that the caller may write to."""
    if fields is None:
        return None
    found = tensors.decode(fields)
    return found if isinstance(found, Quantized) else found.copy()


def named_tensors(fields: Message) -> dict[str, Array]:
    return {name: tensor(each) for name, each in fields.items()}


def result(reply: Message) -> ForwardResult:
    version = reply.pop("version")
    if "outputs" in reply:
        outputs = named_tensors(reply["outputs"])
        return ForwardResult(None, tensor(reply.get("out")), None, None, {}, version, outputs)
    outputs = named_tensors(reply)
    gates = dict(outputs)
    y = gates.pop("y", None)
    out = gates.pop("out", y)
    h_n = gates.pop("h_n", None)
    c_n = gates.pop("c_n", None)
    return ForwardResult(y, out, h_n, c_n, gates, version, outputs)


def gradients(reply: Message) -> BackwardResult:
    return BackwardResult(
        dx=tensor(reply.get("dx")),
        dh0=tensor(reply.get("dh0")),
        dc0=tensor(reply.get("dc0")),
        dattention=tensor(reply.get("dattention")),
        weights=named_tensors(reply.get("weights", {})),
        version=reply["version"],
    )
