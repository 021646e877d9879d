"""The arithmetic of one batch: inputs and records in, outputs and new records out."""

from collections.abc import Callable

import numpy as np

from rnncell import FrameError
from rnnserve.models import arrays
from rnnserve.models.served import ServedModel
from rnnserve.streams.batching.batch import Batch
from rnnserve.streams.states import record_layout
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array


def advance(served: ServedModel, batch: Batch, clock: Callable[[], float]) -> list[bytes]:
    """Deliver the outputs, and return the next records. A row that fails keeps its record."""
    failed: list[int] = []

    def fail(is_bad: Array, problem: Problem) -> None:
        """`is_bad` is (steps, rows, ...)."""
        other_axes = (0, *range(2, is_bad.ndim))
        rows = np.flatnonzero(is_bad.any(axis=other_axes)).tolist()
        batch.fail(rows, problem)
        failed.extend(rows)

    # Bad rows run all the same: the engine keeps rows apart.
    inputs = {}
    for name, frame in served.frames.inputs.items():
        array = batch.gather(name, frame)
        vocabulary_size = served.frames.vocabularies.get(name)
        if vocabulary_size is not None:
            is_unknown = (array < 0) | (array >= vocabulary_size)
            if is_unknown.any():
                detail = f"{name} must hold ids from 0 to {vocabulary_size - 1}"
                fail(is_unknown, Problem("invalid_tensor", detail))
                array = np.where(is_unknown, 0, array)
        elif array.dtype.kind == "f" and not arrays.is_modest(array):
            fail(~np.isfinite(array), arrays.not_finite(name))
        inputs[name] = array

    layout = record_layout(served)
    table = layout.table(batch.records)
    states = table["state"]
    is_ragged = batch.lengths.count(batch.steps) < len(batch.lengths)
    try:
        out = served.step(inputs, states, batch.lengths if is_ragged else None)
    except FrameError as error:
        out = error.out
        for row, cause in error.causes.items():
            batch.fail([row], Problem("invalid_tensor", cause))
            failed.append(row)

    if not arrays.is_modest(states):
        fail(~np.isfinite(states[None]), arrays.overflowed("the state"))
    if out.dtype.kind == "f" and not arrays.is_modest(out):
        largest = np.array([[step.largest_output] for step, _ in batch.origins])
        fail(~(np.abs(out) <= largest), arrays.overflowed(served.frames.output_name))

    reached = [seq + 1 for seq in table["seq"].tolist()]
    table["seq"] = reached
    table["digest"] = batch.digests
    table["deadline"] = table["ttl"] + clock()
    batch.deliver(out, reached)
    later = layout.records(table, batch.records, out, batch.lengths)
    for row in failed:
        later[row] = batch.records[row]
    return later


def recall(served: ServedModel, batch: Batch) -> Batch:
    """Answer repeats from their memos. Returns the rest, rewound to be computed again."""
    layout = record_layout(served)
    rest = []
    for row, record in enumerate(batch.records):
        out = layout.latest_output(record, batch.lengths[row])
        if out is None:
            rest.append(row)
        else:
            batch.only([row]).deliver(out, [int(batch.seqs[row])])
    batch = batch.only(rest)
    batch.records = [layout.rewound(record) for record in batch.records]
    return batch
