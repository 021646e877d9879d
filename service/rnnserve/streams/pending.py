"""A step request as columns with an entry for each stream, and its reply from those columns."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from rnnserve.models.served import ServedModel
from rnnserve.streams.batching.sizes import StepSize
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OutputDType
from rnnserve.wire.tensors import DTYPES, Array

_NO_SIZE = StepSize(length_class=0, most_rows=0)


class PendingStep(msgspec.Struct, eq=False):
    """Once it is settled, each stream is in `errors`, or has its output and the seq `reached`."""

    # What was asked.
    cell: str
    requester: Requester
    owner: str  # the key to which it is counted
    is_many: bool
    output_dtype: OutputDType
    steps: int
    rows: int  # its streams
    inputs: dict[str, Array]  # each (steps, streams, ...), and zero past a stream's length
    ids: list[str]
    addresses: list[str]
    seqs: list[Any]
    epochs: list[Any]
    lengths: list[int]
    digests: list[int]

    # What came of it.
    reached: list[Any]
    outputs: list[tuple[slice, Array]] = []  # some streams, and their (steps, streams, ...)
    errors: dict[int, Problem] = {}
    served: ServedModel | None = None  # of its first stream to run, which sets the reply's shape
    reply_values: int = 0  # at most
    refusal: Problem | None = None  # one that is not about any one stream

    # For audio: see `samples`.
    sent_integers: Array | None = None  # x in its own type, by which PCM is scaled
    ending: Sequence[int] = ()  # the streams whose audio ends
    out_lengths: list[int] | None = None  # None until an audio model has taken it

    # Where it stands in the queue.
    size: StepSize = _NO_SIZE
    places: int = 0
    blockers: int = 0  # how many of its streams have an earlier step that is not settled
    taken: int = 0  # how many of its streams have gone into batches
    running: int = 0  # how many batches with some of its streams are under way
    is_settled: bool = False
    is_abandoned: bool = False
    on_settled: Callable[[], None] | None = None

    @property
    def largest_output(self) -> float:
        name = self.output_dtype if isinstance(self.output_dtype, str) else "float32"
        return float(ml_dtypes.finfo(DTYPES[name]).max)  # type: ignore[no-untyped-call]


def reply(step: PendingStep, served: ServedModel) -> dict[str, Any]:
    """The members of `replies.SteppedMany`, or of `replies.Stepped` if its stream succeeded."""
    out_lengths = None
    if served.frames.audio:
        lengths = step.out_lengths or [0] * step.rows
        out_lengths = [0 if row in step.errors else each for row, each in enumerate(lengths)]
    steps = step.steps if out_lengths is None else max(out_lengths)
    out = _whole_output(step, steps, served.frames.output)
    if not step.is_many:
        members = served.named(out[:, 0], step.output_dtype)
        members["seq"] = step.reached[0]
        return members
    for index in step.errors:
        step.reached[index] = None
    return {
        **served.named(out, step.output_dtype),
        **({} if out_lengths is None else {"out_lengths": out_lengths}),
        "seq": step.reached,
        "errors": {str(index): step.errors[index].details() for index in sorted(step.errors)},
    }


def _whole_output(step: PendingStep, steps: int, frame: np.dtype[Any]) -> Array:
    """(steps, streams, ...), with zeros for the streams that failed."""
    if len(step.outputs) == 1 and not step.errors:
        _, only = step.outputs[0]
        if len(only) == steps:
            return only
    out = np.zeros((steps, step.rows), frame)
    for streams, part in step.outputs:
        out[: len(part), streams] = part[:steps]
        out[len(part) :, streams] = 0  # an attempt that lost its commit may have given more audio
    out[:, list(step.errors)] = 0
    return out


def whole_refusal(step: PendingStep) -> Problem | None:
    """What to raise for a request with errors. None, if its reply can list them.

    A reply lists only streams that have not moved. So a commit that went unconfirmed fails the
    whole request, with the seq of each step that may have lasted. A step that was sent as "any"
    can then be repeated.
    """
    errors = step.errors
    doubts = {i: error for i, error in errors.items() if error.code == "outcome_unknown"}
    if doubts:
        unmoved = errors.keys() - doubts.keys()
        seqs = [None if i in unmoved else seq for i, seq in enumerate(step.reached)]
        detail = f"{next(iter(doubts.values()))}. Sent again with this seq, the step counts once"
        return Problem("outcome_unknown", detail, {"seq": seqs if step.is_many else seqs[0]})
    if not step.is_many:
        return errors[0].detached()
    if step.refusal and len(errors) == step.rows:
        return step.refusal.detached()
    return None
