"""A step request as rows, one per stream, and its reply from those rows.

Rows from any requests share a batch. Their tensors are bytes, which are quick to hash and to join.
"""

from itertools import repeat
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest as digest

from rnncell import as_indices
from rnnserve import arrays
from rnnserve.model import Model
from rnnserve.problems import Problem
from rnnserve.streams.records import split_rows
from rnnserve.wire.requests import OutputDType, Step, StepMany
from rnnserve.wire.tensors import DTYPES, Array

_SEEDS = {"float16": 1, "bfloat16": 2}
_INTEGERS = {dtype for dtype in DTYPES.values() if dtype.kind in "iu"}


class Form(msgspec.Struct, eq=False):
    """What the rows of one request have in common."""

    owner: bytes  # see `records.owner_field`
    steps: int
    streams: int
    width: int | None  # of x; None where it holds ids
    has_attention: bool
    output_dtype: OutputDType
    model: Model | None = None  # of its first stream to run, which sets the reply's shape
    refusal: Problem | None = None  # one that is not about any one stream

    @property
    def largest_output(self) -> float:
        name = self.output_dtype if isinstance(self.output_dtype, str) else "float32"
        return float(ml_dtypes.finfo(DTYPES[name]).max)  # type: ignore[no-untyped-call]


class Row(msgspec.Struct, eq=False):
    """One stream's step. It ends with either `error`, or `out` and the seq that it `reached`."""

    form: Form
    id: str
    length: int
    x: bytes
    attention: bytes
    digest: int
    seq: int | str
    epoch: int | str | None
    out: bytes = b""
    reached: int = 0
    progress: bytes = b""  # see `records.progress`; empty for a repeat, which changes nothing
    error: Problem | None = None


def row_of(id: str, request: Step, owner: bytes) -> list[Row]:
    x, width = _input(request.x, "T")
    form = Form(owner, len(x), 1, width, request.attention is not None, request.output_dtype)
    data = x.tobytes()
    attention = _attention(request.attention, x.shape[:1]).tobytes() if form.has_attention else b""
    return [
        Row(
            form,
            id,
            len(x),
            data,
            attention,
            digest(data + attention, _seed(form)),
            request.seq,
            request.epoch,
        )
    ]


def rows_of(request: StepMany, owner: bytes) -> list[Row]:
    count = len(request.streams)
    if arrays.shape_of(request.x) == (0,):  # nested lists cannot show the axes after an empty one
        x, width = np.empty((0, count)), None
    else:
        x, width = _input(request.x, "TS")
    if x.shape[1] != count:
        raise Problem("invalid_tensor", f"x has shape {x.shape}, but there are {count} streams")
    form = Form(owner, len(x), count, width, request.attention is not None, request.output_dtype)
    lengths = None if request.lengths is None else _lengths(request.lengths, form)
    chunks = hashed = chunks_of(x, lengths)
    attention = [b""] * count
    if form.has_attention:
        attention = chunks_of(_attention(request.attention, x.shape[:2]), lengths)
        hashed = list(map(bytes.__add__, chunks, attention))
    columns: tuple[Any, ...] = (
        request.streams,
        lengths or repeat(form.steps),
        chunks,
        attention,
        map(digest, hashed, repeat(_seed(form))),
        repeat("any") if request.seq == "any" else request.seq,
        request.epoch or repeat(None),
    )
    return list(map(Row, repeat(form), *columns))


def _seed(form: Form) -> int:
    """A step's output was checked against the range of its type, so a repeat must keep the type."""
    return _SEEDS.get(form.output_dtype, 0) if type(form.output_dtype) is str else 0


def _input(tensor: Any, axes: str) -> tuple[Array, int | None]:
    """x as float32 with its width, or as int64 ids without one."""
    shape = arrays.shape_of(tensor)
    if len(shape) == len(axes) + 1:
        return arrays.floats("x", tensor), shape[-1]
    if len(shape) == len(axes) and (0 in shape or getattr(tensor, "dtype", None) in _INTEGERS):
        return as_indices("x", arrays.for_engine(tensor)), None
    names = ", ".join(axes)
    raise Problem(
        "invalid_tensor", f"x must be ({names}, C) numbers or ({names}) ids, got shape {shape}"
    )


def _attention(tensor: Any, shape: tuple[int, ...]) -> Array:
    array = arrays.floats("attention", tensor)
    if array.shape not in (shape, (*shape, 1)) and (array.size or shape[0]):
        raise Problem("invalid_tensor", f"attention must have shape {shape}, got {array.shape}")
    return array.reshape(shape)


def _lengths(tensor: Any, form: Form) -> list[int]:
    array = as_indices("lengths", arrays.for_engine(tensor))
    if array.shape != (form.streams,) or array.min() < 0 or array.max() > form.steps:
        raise Problem(
            "invalid_tensor", f"lengths must be {form.streams} integers from 0 to {form.steps}"
        )
    lengths: list[int] = array.tolist()
    return lengths


def chunks_of(array: Array, lengths: list[int] | None) -> list[bytes]:
    """Each stream's real steps of a (T, S, ...) array."""
    if lengths is None:
        return split_rows(array.swapaxes(0, 1))
    return [array[:length, i].tobytes() for i, length in enumerate(lengths)]


def stacked(chunks: list[bytes], steps: int, frame: np.dtype[Any]) -> Array:
    """Chunks side by side as (steps, rows, *frame.shape), with zeros after the short ones."""
    size = steps * frame.itemsize
    if len(data := b"".join(chunks)) != size * len(chunks):
        data = b"".join([chunk.ljust(size, b"\0") for chunk in chunks])
    return np.ndarray((len(chunks), steps), frame, data).swapaxes(0, 1)


def reply_to_one(rows: list[Row]) -> dict[str, Any]:
    """The members of `replies.Stepped`."""
    (row,) = rows
    if row.error:
        raise row.error.detached()
    model = row.form.model
    assert model is not None
    out = arrays.narrowed(
        np.ndarray(row.length, model.output_frame, row.out), row.form.output_dtype
    )
    return {model.output_name: out, "seq": row.reached}


def reply_to_many(rows: list[Row], model: Model) -> dict[str, Any]:
    """The members of `replies.SteppedMany`."""
    form, chunks = rows[0].form, [b"" if row.error else row.out for row in rows]
    out = stacked(chunks, form.steps, model.output_frame)
    return {
        model.output_name: arrays.narrowed(out, form.output_dtype),
        "seq": [None if row.error else row.reached for row in rows],
        "errors": {str(i): row.error.details() for i, row in enumerate(rows) if row.error},
    }
