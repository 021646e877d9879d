"""The arithmetic of one batch: inputs and states in; outputs, states and their commit out."""

from collections.abc import Callable

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from rnncell import FrameError
from rnnserve.models import arrays
from rnnserve.models.served import ServedModel
from rnnserve.stores.records import STEPPED, Header
from rnnserve.stores.streams import Commit
from rnnserve.streams.batching.batch import Batch
from rnnserve.streams.states.layout import RecordLayout, record_layout
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array


class Advanced(msgspec.Struct):
    """The rows that have not failed, and what they come to."""

    batch: Batch
    commit: Commit
    states: list[bytes]


def advance(served: ServedModel, batch: Batch, clock: Callable[[], float]) -> Advanced:
    """Also delivers the outputs."""
    failed: set[int] = set()

    def fail(is_bad: Array, problem: Problem) -> None:
        """`is_bad` is (steps, rows, ...)."""
        other_axes = (0, *range(2, is_bad.ndim))
        rows = np.flatnonzero(is_bad.any(axis=other_axes)).tolist()
        batch.fail(rows, problem)
        failed.update(rows)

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
    rows = layout.rows(batch.states)
    is_ragged = batch.lengths.count(batch.steps) < len(batch.lengths)
    try:
        out = served.step(inputs, rows, batch.lengths if is_ragged else None)
    except FrameError as error:
        out = error.out
        for row, cause in error.causes.items():
            code = "stream_ended" if row in error.ended else "invalid_tensor"
            batch.fail([row], Problem(code, cause))
            failed.add(row)

    if not arrays.is_modest(rows):
        fail(~np.isfinite(rows[None]), arrays.overflowed("the state"))
    if out.dtype.kind == "f" and not arrays.is_modest(out):
        largest = np.array([[step.largest_output] for step, _ in batch.origins])
        fail(~(np.abs(out) <= largest), arrays.overflowed(served.frames.output_name))

    states = layout.states(rows)
    commit, reached = _commit_of(layout, batch, inputs, states, out, clock())
    batch.deliver(out, reached, served.model.stream_signature.out_lengths(rows))
    if not failed:
        return Advanced(batch, commit, states)
    sound = [row for row in range(len(states)) if row not in failed]
    return Advanced(batch.only(sound), commit.without(failed), [states[row] for row in sound])


def _commit_of(
    layout: RecordLayout,
    batch: Batch,
    inputs: dict[str, Array],
    states: list[bytes],
    out: Array,
    now: float,
) -> tuple[Commit, list[int]]:
    """With the seq that each row reaches. A row logs its inputs, or writes a checkpoint."""
    headers = []
    pieces = []
    reached = []
    runs_of = {length: layout.runs(length) for length in set(batch.lengths)}
    may_log = min(runs_of.values()) <= layout.most_logged_frames
    chunks = layout.logged(inputs, batch.lengths) if may_log else []
    columns = zip(map(STEPPED.unpack, batch.headers), batch.lengths, batch.digests, strict=True)
    for row, (header, length, digest) in enumerate(columns):
        seq, _, _, ttl, checksum, count, logged, has_output, fixed = header
        runs = runs_of[length]
        if not length:
            piece = b""
        elif logged + runs <= layout.most_logged_frames:
            piece = chunks[row]
            checksum = xxh3_64_intdigest(piece, checksum)  # as `records.checksum_of`
            count += 1
            logged += runs
        else:
            piece = layout.checkpoint(states[row], batch.states[row], out, row, length)
            checksum = xxh3_64_intdigest(piece)
            count = 1
            logged = 0
        seq += 1
        has_output = has_output or length > 0
        headers.append(
            STEPPED.pack(seq, digest, now + ttl, ttl, checksum, count, logged, has_output, fixed)
        )
        pieces.append(piece)
        reached.append(seq)
    return Commit(batch.addresses, batch.headers, headers, pieces), reached


def recall(served: ServedModel, batch: Batch, checkpoints: list[bytes]) -> Batch:
    """Answer repeats from their memos. Returns the rest, rewound to be computed again."""
    layout = record_layout(served)
    rest = []
    for row, checkpoint in enumerate(checkpoints):
        out = layout.remembered_output(checkpoint, batch.lengths[row])
        if out is None:
            rest.append(row)
        else:
            batch.only([row]).deliver(out, [int(batch.seqs[row])], [len(out)])
    batch = batch.only(rest)
    batch.states = [layout.earlier_state(checkpoints[row]) for row in rest]
    headers = map(Header.unpack, batch.headers)
    batch.headers = [header._replace(seq=header.seq - 1).pack() for header in headers]
    return batch
