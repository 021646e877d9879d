"""Between a caller's values and messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rnnserve.client.errors import Invalid
from rnnserve.wire import tensors
from rnnserve.wire.requests import NAME_PATTERN
from rnnserve.wire.tensors import DTYPES, Array, Quantized

Message = dict[str, Any]
OutputDType = str | Mapping[str, Any] | None

_NAME = re.compile(NAME_PATTERN)
_SENT_AS_THEY_ARE = set(DTYPES.values()) - {DTYPES["float64"]}


@dataclass(slots=True, eq=False)
class Result:
    """A tensor is None where the reply has none. `out` is `y` where there are no output layers."""

    y: Any
    out: Any
    h_n: Any
    c_n: Any
    gates: dict[str, Array]
    version: str


@dataclass(slots=True, eq=False)
class Gradients:
    """A tensor is None, and `weights` empty, where the kind or the cell has none."""

    dx: Any
    dh0: Any
    dc0: Any
    dattention: Any
    weights: dict[str, Array]
    version: str


class State(NamedTuple):
    """A stream's, each (layers, width). Only an LSTM has `c`."""

    h: Array
    c: Array | None


def path(cell: str, *rest: str) -> str:
    """A name such as "a/weights" or ".." would reach another route."""
    for name in cell, *rest:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise Invalid(f"names and ids must match {NAME_PATTERN}, got {name!r:.200}")
    return "/".join(("/v1/cells", cell, *rest))


def given(**fields: object) -> Message:
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in fields.items()
        if value is not None
    }


def arrays(**values: object) -> Message:
    """Those that are given, in types that a message can hold."""
    return {name: as_tensor(name, value) for name, value in values.items() if value is not None}


def as_tensor(name: str, value: object) -> Array | Quantized:
    if isinstance(value, Quantized):
        return Quantized(np.asarray(value.values), float(value.scale), float(value.shift))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise Invalid(f"{name} is not an array of numbers: {error}") from None
    if array.dtype in _SENT_AS_THEY_ARE:
        return array
    if array.dtype.kind not in "fiu":
        raise Invalid(f"{name} must hold real numbers, got {array.dtype.name}")
    with np.errstate(over="ignore"):  # the server refuses what became infinite
        return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)


def tensor(fields: Message | None) -> Any:
    """A reply's tensor, in memory that the caller may write to."""
    if fields is None:
        return None
    found = tensors.decode(fields)
    return found if isinstance(found, Quantized) else found.copy()


def named_tensors(fields: Message) -> dict[str, Array]:
    return {name: tensor(each) for name, each in fields.items()}


def result(reply: Message) -> Result:
    version = reply.pop("version")
    y, out, h_n, c_n = (tensor(reply.pop(name, None)) for name in ("y", "out", "h_n", "c_n"))
    return Result(y, y if out is None else out, h_n, c_n, named_tensors(reply), version)


def gradients(reply: Message) -> Gradients:
    dx, dh0, dc0, dattention = (tensor(reply.get(n)) for n in ("dx", "dh0", "dc0", "dattention"))
    weights = named_tensors(reply.get("weights", {}))
    return Gradients(dx, dh0, dc0, dattention, weights, reply["version"])
