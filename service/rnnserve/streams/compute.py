"""The arithmetic of one batch: inputs and records in, outputs and new records out."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnnserve.models import arrays
from rnnserve.models.served import Model
from rnnserve.streams.batch import Batch
from rnnserve.streams.tickets import Ticket
from rnnserve.support.problems import Problem
from rnnserve.wire.tensors import Array

_ATTENTION_FRAME = np.dtype((np.float32, (1,)))


def check_fit(model: Model, ticket: Ticket) -> None:
    """Refuse a request that would make the engine refuse its whole batch."""
    d, shape = model.descriptor, ticket.x.shape
    if (steps := shape[0]) and shape[2:] != model.input_frame.shape:
        expected = "ids" if d.takes_ids else f"{d.x_size} numbers a step"
        got = shape[2] if shape[2:] else "ids"
        raise Problem("invalid_tensor", f"x must hold {expected}, got {got}")
    if (ticket.attention is None) == d.attention:
        verb = "needs" if d.attention else "takes no"
        raise Problem("invalid_tensor", f"this cell {verb} attention")
    if d.max_steps and steps > d.max_steps:
        raise Problem("invalid_tensor", f"x has {steps} steps, but max_steps is {d.max_steps}")
    model.check_limits(steps, shape[1])
    if (first := ticket.model) is None:
        ticket.model = model
    elif (first.output_name, first.output_frame) != (model.output_name, model.output_frame):
        raise Problem(
            "version_conflict",
            f"version {model.version} gives outputs of another shape than the request's other "
            "streams do: step its streams in a request of their own",
        )


def advance(model: Model, batch: Batch, clock: Callable[[], float]) -> list[bytes]:
    """Deliver the outputs, and return the next records. A row that fails keeps its record."""
    x, attention, lengths = batch.gather("x", model.input_frame), None, batch.lengths
    failed: list[int] = []

    def fail(is_bad: Array, problem: Problem) -> None:
        rows = np.flatnonzero(is_bad.any(axis=(0, *range(2, is_bad.ndim)))).tolist()
        batch.fail(rows, problem)
        failed.extend(rows)

    # Bad rows run all the same: the engine keeps rows apart.
    if (size := model.vocabulary_size) is not None:
        if (unknown := (x < 0) | (x >= size)).any():
            fail(unknown, Problem("invalid_tensor", f"x must hold ids from 0 to {size - 1}"))
            x = np.where(unknown, 0, x)
    elif not arrays.is_modest(x):
        fail(~np.isfinite(x), arrays.not_finite("x"))
    if model.descriptor.attention:
        attention = batch.gather("attention", _ATTENTION_FRAME)
        fail(~np.isfinite(attention), arrays.not_finite("attention"))

    table = model.records.table(batch.records)
    states = model.records.states(table).values()
    h0, c0, *_ = *map(np.ndarray.copy, states), None
    ragged = None if lengths.count(batch.steps) == len(lengths) else lengths
    result = model.cell.forward_time_major(x, h0, c0, ragged, attention)

    finals: tuple[Any, ...] = result.h_n, result.c_n
    for stored, state in zip(states, finals, strict=False):
        stored[...] = state
        if not arrays.is_modest(state):
            fail(~np.isfinite(state), arrays.overflowed("the state"))
    if (out := result.out).dtype.kind == "f" and not arrays.is_modest(out):
        largest = np.array([[ticket.largest_output] for ticket, _ in batch.origins])
        fail(~(np.abs(out) <= largest), arrays.overflowed(model.output_name))

    table["seq"] = reached = [seq + 1 for seq in table["seq"].tolist()]
    table["digest"] = batch.digests
    table["deadline"] = table["ttl"] + clock()
    batch.deliver(out, reached)
    later = model.records.records(table, batch.records, out, lengths)
    for row in failed:
        later[row] = batch.records[row]
    return later


def recall(model: Model, batch: Batch) -> Batch:
    """Answer repeats from their memos. Returns the rest, rewound to be computed again."""
    rest = []
    for row, record in enumerate(batch.records):
        if (out := model.records.latest_output(record, batch.lengths[row])) is None:
            rest.append(row)
        else:
            batch.only([row]).deliver(out, [int(batch.seqs[row])])
    batch = batch.only(rest)
    batch.records = list(map(model.records.rewound, batch.records))
    return batch
