"""A step request as columns with an entry for each stream, and its reply from those columns."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import ml_dtypes
import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest as digest

from rnncell import as_indices
from rnnserve.models import arrays
from rnnserve.models.served import Model
from rnnserve.support.problems import Problem
from rnnserve.wire.requests import OutputDType, Step, StepMany
from rnnserve.wire.tensors import DTYPES, Array

_SEEDS = {"float16": 1, "bfloat16": 2}
_INTEGERS = {dtype for dtype in DTYPES.values() if dtype.kind in "iu"}


class Ticket(msgspec.Struct, eq=False):
    """Once it is settled, each stream is in `errors`, or has its output and the seq `reached`."""

    cell: str
    owner: bytes  # see `records.owner_field`
    is_many: bool
    output_dtype: OutputDType
    x: Array  # (T, S, C), or (T, S) ids. It is zero past a stream's length, as `attention` is.
    attention: Array | None  # (T, S, 1)
    ids: list[str]
    seqs: list[Any]
    epochs: list[Any]
    lengths: list[int]
    digests: list[int]
    reached: list[Any]
    outputs: list[tuple[slice, Array]] = []  # some streams, and their (steps, streams, ...)
    errors: dict[int, Problem] = {}
    model: Model | None = None  # of its first stream to run, which sets the reply's shape
    refusal: Problem | None = None  # one that is not about any one stream
    places: int = 0  # that it takes in the queue
    is_settled: bool = False
    on_settled: Callable[[], None] | None = None

    @property
    def largest_output(self) -> float:
        name = self.output_dtype if isinstance(self.output_dtype, str) else "float32"
        return float(ml_dtypes.finfo(DTYPES[name]).max)  # type: ignore[no-untyped-call]


def for_one(cell: str, owner: bytes, request: Step, id: str) -> Ticket:
    x, dtype = _input(request.x, "T"), request.output_dtype
    data, attention = x.tobytes(), request.attention
    if attention is not None:
        attention = _attention(attention, x.shape[:1]).reshape(len(x), 1, 1)
        data += attention.tobytes()
    columns = [id], [request.seq], [request.epoch], [len(x)], [digest(data, _seed(dtype))], [None]
    return Ticket(cell, owner, False, dtype, x[:, None], attention, *columns)


def for_many(cell: str, owner: bytes, request: StepMany) -> Ticket:
    count, dtype, attention = len(request.streams), request.output_dtype, request.attention
    if request.x.shape == (0,):  # nested lists cannot show the axes after an empty one
        x = np.empty((0, count))
    elif (x := _input(request.x, "TS")).shape[1] != count:
        raise Problem("invalid_tensor", f"x has shape {x.shape}, but there are {count} streams")
    lengths = [len(x)] * count if request.lengths is None else _lengths(request.lengths, x)
    x, chunks = _real_steps(x, lengths)
    if attention is not None:
        attention = _attention(attention, x.shape[:2]).reshape(len(x), count, 1)
        attention, more = _real_steps(attention, lengths)
        chunks = map(bytes.__add__, chunks, more)
    seqs = ["any"] * count if request.seq == "any" else request.seq
    epochs = list(request.epoch or [None] * count)
    digests = list(map(digest, chunks, repeat(_seed(dtype))))
    columns = request.streams, seqs, epochs, lengths, digests, [None] * count
    return Ticket(cell, owner, True, dtype, x, attention, *columns)


def _seed(dtype: OutputDType) -> int:
    """A step's output was checked against the range of its type, so a repeat must keep the type."""
    return _SEEDS.get(dtype, 0) if type(dtype) is str else 0


def _real_steps(array: Array, lengths: list[int]) -> tuple[Array, Iterable[bytes]]:
    """A (T, S, ...) array with zeros for its padding, and each stream's bytes without."""
    steps, count = len(array), len(lengths)
    if lengths.count(steps) < count:
        array = array.copy()
        array[np.arange(steps)[:, None] >= lengths] = 0
    elif steps == 1 and array.size:
        return array, array.ravel().view((np.void, array.nbytes // count)).tolist()
    return array, (array[:length, i].tobytes() for i, length in enumerate(lengths))


def _input(tensor: Any, axes: str) -> Array:
    """x as float32, or as int64 ids, which have no width."""
    shape = tensor.shape
    if len(shape) == len(axes) + 1:
        if shape[0] and not shape[-1]:  # no data would bound its steps
            raise Problem("invalid_tensor", f"x must hold numbers in each step, got shape {shape}")
        return arrays.floats("x", tensor)
    if len(shape) == len(axes) and (0 in shape or getattr(tensor, "dtype", None) in _INTEGERS):
        return as_indices("x", arrays.for_engine(tensor))
    names = ", ".join(axes)
    raise Problem(
        "invalid_tensor", f"x must be ({names}, C) numbers or ({names}) ids, got shape {shape}"
    )


def _attention(tensor: Any, shape: tuple[int, ...]) -> Array:
    array = arrays.floats("attention", tensor)
    if array.shape not in (shape, (*shape, 1)) and (array.size or shape[0]):
        raise Problem("invalid_tensor", f"attention must have shape {shape}, got {array.shape}")
    return array


def _lengths(tensor: Any, x: Array) -> list[int]:
    array, (steps, count) = as_indices("lengths", arrays.for_engine(tensor)), x.shape[:2]
    if array.shape != (count,) or array.min() < 0 or array.max() > steps:
        raise Problem("invalid_tensor", f"lengths must be {count} integers from 0 to {steps}")
    lengths: list[int] = array.tolist()
    return lengths


def reply(ticket: Ticket, model: Model) -> dict[str, Any]:
    """The members of `replies.SteppedMany`, or of `replies.Stepped` if its stream succeeded."""
    steps, outputs, errors = len(ticket.x), ticket.outputs, ticket.errors
    if errors or len(outputs) > 1 or len(out := outputs[0][1]) < steps:
        out = np.zeros((steps, len(ticket.ids)), model.output_frame)
        for streams, part in outputs:
            out[: len(part), streams] = part
        for i in errors:
            out[:, i], ticket.reached[i] = 0, None
    name, dtype = model.output_name, ticket.output_dtype
    if not ticket.is_many:
        return {name: arrays.narrowed(out[:, 0], dtype), "seq": ticket.reached[0]}
    details = {str(i): errors[i].details() for i in sorted(errors)}
    return {name: arrays.narrowed(out, dtype), "seq": ticket.reached, "errors": details}
