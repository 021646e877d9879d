"""From a step's message to a pending step. Its model is not known yet: each stream has its own."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as digest

from rnncell import as_indices
from rnnserve.models import arrays
from rnnserve.models.served import input_key
from rnnserve.stores.addresses import address_of, addresses_of, holder_for
from rnnserve.streams import samples
from rnnserve.streams.pending import PendingStep
from rnnserve.streams.states.chunks import chunks_in
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OutputDType, Step, StepMany, WithFrames
from rnnserve.wire.tensors import DTYPES, Array

_SEEDS = {"float16": 1, "bfloat16": 2}
_INTEGERS = {dtype for dtype in DTYPES.values() if dtype.kind in "iu"}


def for_one(cell: str, requester: Requester, request: Step, id: str) -> PendingStep:
    x = _main_input(request.x, "T")
    inputs = {"x": x[:, None]}
    data = x.tobytes()
    for name, tensor in _further_inputs(request):
        inputs[name] = _further_input(name, tensor, x.shape[:1])[:, None]
        data += inputs[name].tobytes()
    step = PendingStep(
        cell=cell,
        requester=requester,
        owner=requester.caller.name,
        is_many=False,
        output_dtype=request.output_dtype,
        steps=len(x),
        rows=1,
        inputs=inputs,
        ids=[id],
        addresses=[address_of(id, holder_for(requester.caller))],
        seqs=[request.seq],
        epochs=[request.epoch],
        lengths=[len(x)],
        digests=[digest(data, _seed(request.output_dtype))],
        reached=[None],
        sent_integers=_integers(request.x),
    )
    if request.end:
        samples.make_room_for_ends(step, [True])
    return step


def for_many(cell: str, requester: Requester, request: StepMany) -> PendingStep:
    count = len(request.streams)
    is_empty_list = request.x.shape == (0,)  # which cannot show the axes after its first
    x = np.empty((0, count)) if is_empty_list else _main_input(request.x, "TS")
    if x.shape[1] != count:
        raise Problem("invalid_tensor", f"x has shape {x.shape}, but there are {count} streams")
    lengths = [len(x)] * count if request.lengths is None else _lengths(request.lengths, x)

    inputs = {}
    inputs["x"], chunks = _real_steps(x, lengths)
    for name, tensor in _further_inputs(request):
        inputs[name], more = _real_steps(_further_input(name, tensor, x.shape[:2]), lengths)
        chunks = list(map(bytes.__add__, chunks, more, strict=True))
    step = PendingStep(
        cell=cell,
        requester=requester,
        owner=requester.caller.name,
        is_many=True,
        output_dtype=request.output_dtype,
        steps=len(x),
        rows=count,
        inputs=inputs,
        ids=request.streams,
        addresses=addresses_of(request.streams, holder_for(requester.caller)),
        seqs=["any"] * count if request.seq == "any" else request.seq,
        epochs=list(request.epoch or [None] * count),
        lengths=lengths,
        digests=list(map(digest, chunks, repeat(_seed(request.output_dtype)))),
        reached=[None] * count,
        sent_integers=_integers(request.x),
    )
    ends = request.end if isinstance(request.end, list) else [request.end] * count
    if True in ends:
        samples.make_room_for_ends(step, ends)
    return step


def _integers(tensor: Any) -> Array | None:
    return tensor if type(tensor) is np.ndarray and tensor.dtype.kind in "iu" else None


def _further_inputs(request: WithFrames) -> list[tuple[str, Any]]:
    """By their keys, in an order that does not depend on the message's."""
    inputs = request.further_inputs()
    return [(input_key(name), inputs[name]) for name in sorted(inputs)] if inputs else []


def _seed(dtype: OutputDType) -> int:
    """A step's output was checked against the range of its type, so a repeat must keep the type."""
    return _SEEDS.get(dtype, 0) if type(dtype) is str else 0


def _real_steps(array: Array, lengths: list[int]) -> tuple[Array, Iterable[bytes]]:
    """A (T, S, ...) array with zeros for its padding, and each stream's bytes without."""
    if lengths.count(len(array)) < len(lengths):
        array = array.copy()
        array[np.arange(len(array))[:, None] >= lengths] = 0
    return array, chunks_in(array, lengths)


def _main_input(tensor: Any, axes: str) -> Array:
    """x as float32, or as int64 ids. Ids and samples have no width."""
    shape = tensor.shape
    if len(shape) == len(axes) + 1:
        if shape[0] and not shape[-1]:  # no data would bound its steps
            raise Problem("invalid_tensor", f"x must hold numbers in each step, got shape {shape}")
        return arrays.floats("x", tensor)
    if len(shape) != len(axes):
        raise wrong_axes(axes, shape)
    if 0 in shape or getattr(tensor, "dtype", None) in _INTEGERS:
        return as_indices("x", arrays.for_engine(tensor))
    return arrays.floats("x", tensor)


def wrong_axes(axes: str, shape: tuple[int, ...]) -> Problem:
    names = ", ".join(axes)
    forms = f"({names}, C) numbers or ({names}) ids, or for an audio model ({names}) samples"
    return Problem("invalid_tensor", f"x must be {forms}; got shape {shape}")


def _further_input(name: str, tensor: Any, leading: tuple[int, ...]) -> Array:
    """With x's `leading` axes and then a width, which may be left out where it is 1."""
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind == "b":
        tensor = tensor.astype(np.float32)
    array = arrays.floats(f"{name:.80}", tensor)
    if not leading[0] and not array.size:
        return array.reshape(*leading, 0)
    if array.shape[: len(leading)] != leading or array.ndim > len(leading) + 1:
        detail = f"{name:.80} must have shape {leading}, or that and a width, got {array.shape}"
        raise Problem("invalid_tensor", detail)
    return array.reshape(*leading, math.prod(array.shape[len(leading) :]))


def _lengths(tensor: Any, x: Array) -> list[int]:
    array = as_indices("lengths", arrays.for_engine(tensor))
    steps, count = x.shape[:2]
    if array.shape != (count,) or array.min() < 0 or array.max() > steps:
        raise Problem("invalid_tensor", f"lengths must be {count} integers from 0 to {steps}")
    lengths: list[int] = array.tolist()
    return lengths
