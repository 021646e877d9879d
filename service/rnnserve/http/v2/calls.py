"""What an inference request means here: a forward, or a step of the stream that its sequence is."""

import hashlib
import math
import re
import secrets
from contextlib import suppress
from functools import lru_cache
from typing import Any

import rnncell
from rnnserve.http.v2.messages import Call
from rnnserve.models.signature import BATCH_AXES, Port, signature
from rnnserve.service import Service
from rnnserve.support.keys import Caller
from rnnserve.support.problems import Problem
from rnnserve.wire.encodings import validate
from rnnserve.wire.requests import NAME_PATTERN, Forward, OpenStream, Step
from rnnserve.wire.tensors import Array

_NAME = re.compile(NAME_PATTERN)
_EPOCH_PREFIX = "v2-"  # marks the streams that a sequence began, which another may replace


async def run(service: Service, name: str, call: Call, caller: Caller) -> dict[str, Any]:
    """The outputs, with `version` or `seq`."""
    given = call.parameters
    if unknown := call.inputs.keys() - {"x", "h0", "c0", "lengths", "attention"}:
        known = ", ".join(signature(await service.catalogue.outline(name)).inputs)
        raise Problem("invalid_request", f"there is no input {min(unknown)!r:.80}, only {known}")
    if "x" not in call.inputs:
        raise Problem("invalid_request", "the input x is missing")
    if given.sequence_id:
        return await _step(service, name, call, caller)
    if given.sequence_start or given.sequence_end or given.seq != "any":
        raise Problem("invalid_request", "a sequence needs a non-zero or non-empty sequence_id")
    return await _forward(service, name, call)


def stream_id(sequence_id: int | str) -> str:
    """The id as it is written or, if that cannot name a stream, its hash."""
    if _NAME.fullmatch(text := str(sequence_id)):
        return text
    return "sha256-" + hashlib.sha256(text.encode()).hexdigest()


async def _forward(service: Service, name: str, call: Call) -> dict[str, Any]:
    options = {"outputs": list(call.outputs) or None, "output_dtype": call.parameters.output_dtype}
    return await service.inference.forward(name, validate(Forward, call.inputs | options))


async def _step(service: Service, name: str, call: Call, caller: Caller) -> dict[str, Any]:
    given, id = call.parameters, stream_id(call.parameters.sequence_id)
    cell = await service.catalogue.outline(name)
    request = _as_step(cell, call)
    wants_states, is_new = "h_n" in call.outputs or "c_n" in call.outputs, False
    if given.sequence_start:
        request.epoch, is_new = await _start(service, name, id, call, caller)
    try:
        # All that a request does, it does to one stream, though another start may take the id.
        if request.epoch is None and (given.sequence_end or wants_states):
            request.epoch = await service.streams.epoch(name, id, caller)
        reply = await service.steps.reply(await service.steps.submit(name, id, request, caller))
    except Problem as problem:
        if is_new:
            await _close(service, name, id, caller, request.epoch)
        if problem.code != "stream_not_found":
            raise
        raise Problem(
            "invalid_request",
            f"sequence {given.sequence_id!r} is not open: its first request needs the START flag",
        ) from None
    output = "out" if "out" in reply else "y"
    reply[output] = _as_batch(cell, output, reply[output])
    if call.outputs:
        if wants_states:
            reply |= await _states(service, name, id, caller, request.epoch, reply["seq"])
        reply = {key: reply[key] for key in (*call.outputs, "seq") if key in reply}
    if given.sequence_end:
        await _close(service, name, id, caller, request.epoch)
    return reply


def _as_step(cell: rnncell.Cell, call: Call) -> Step:
    """Refuses all that it can before the stream moves."""
    given, (inputs, outputs) = call.parameters, signature(cell)
    if unknown := call.outputs.keys() - outputs.keys():
        known = ", ".join(outputs)
        raise Problem("invalid_request", f"a sequence has no {min(unknown)!r:.80}, only {known}")
    if "lengths" in call.inputs:
        raise Problem("invalid_request", "a sequence takes no lengths: send only the real steps")
    if given.sequence_start and given.seq not in (1, "any"):
        raise Problem("invalid_request", f"a sequence starts at seq 1, got {given.seq!s:.40}")
    if not given.sequence_start and ("h0" in call.inputs or "c0" in call.inputs):
        raise Problem("invalid_request", "only a sequence's first request takes h0 and c0")
    fields: dict[str, Any] = {"seq": given.seq, "output_dtype": given.output_dtype}
    fields["x"] = _only_row("x", call.inputs["x"], inputs["x"])
    if (attention := call.inputs.get("attention")) is not None:
        if port := inputs.get("attention"):
            has_width = attention.ndim == len(port.axes)
            attention = _only_row(
                "attention", attention if has_width else attention[..., None], port
            )
        fields["attention"] = attention
    return validate(Step, fields)


def _only_row(name: str, array: Array, port: Port) -> Array:
    """A batch of one without its batch axis. In every format, it lies in memory step by step."""
    if (shape := _shape_of_row(port.axes, array.shape)) is None:
        raise Problem(
            "invalid_tensor",
            f"in a sequence, {name} is a batch of one with axes ({', '.join(port.axes)}); "
            f"got shape {array.shape}",
        )
    return array.reshape(shape)


@lru_cache(maxsize=1024)
def _shape_of_row(axes: tuple[str, ...], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    sizes = dict(zip(axes, shape, strict=False))
    if len(shape) != len(axes) or any(sizes.pop(axis, 1) != 1 for axis in BATCH_AXES):
        return None
    first, *blocks = sizes.values()  # steps or layers, then the width in any blocks
    return (first, math.prod(blocks)) if blocks else (first,)


def _as_batch(cell: rnncell.Cell, name: str, row: Array) -> Array:
    match cell.descriptor.activation_format:
        case "tnc":
            return row[:, None]
        case "ntc":
            return row[None]
        case "packed":
            return cell.layout(name, len(row), 1).pack(row[:, None])


async def _start(
    service: Service, name: str, id: str, call: Call, caller: Caller
) -> tuple[str, bool]:
    """The stream's epoch, and whether it is new: this request may repeat the one that opened it.

    As in Triton, a start replaces a live sequence; but not if it has a `seq`, which makes it a
    repeat or a conflict, and never a stream that was opened otherwise.
    """
    ports = signature(await service.catalogue.outline(name)).inputs
    fields: dict[str, Any] = {"epoch": (epoch := _EPOCH_PREFIX + secrets.token_hex(8))}
    for state in "h0", "c0":
        if (array := call.inputs.get(state)) is not None:
            fields[state] = _only_row(state, array, ports[state]) if state in ports else array
    request = validate(OpenStream, fields)
    try:
        await service.streams.open(name, id, request, caller)
    except Problem as problem:
        if problem.code != "stream_exists":
            raise
        info = await service.streams.read(name, id, caller)
        live = str(info["epoch"])
        if not live.startswith(_EPOCH_PREFIX) or info["owner"] != caller.name:
            raise
        if call.parameters.seq != "any":
            return live, False
        await _forward(service, name, call)  # a request that would be refused replaces nothing
        await _close(service, name, id, caller, live)
        await service.streams.open(name, id, request, caller)
    return epoch, True


async def _states(
    service: Service, name: str, id: str, caller: Caller, epoch: int | str | None, seq: int
) -> dict[str, Array]:
    info: dict[str, Any] = dict(await service.streams.read(name, id, caller, epoch))
    if info["seq"] != seq:
        detail = f"step {seq} was taken, but so was another before its state could be read"
        raise Problem("seq_conflict", detail)
    return {state: info[state][:, None] for state in ("h_n", "c_n") if state in info}


async def _close(
    service: Service, name: str, id: str, caller: Caller, epoch: int | str | None
) -> None:
    with suppress(Problem):  # its ttl will end it; the step's own outcome matters more
        await service.streams.close(name, id, caller, epoch)
