"""Whether a model can take a request's step. One that it cannot must not fail its whole batch."""

from rnncell.model.audio.samples import ONLY_AUDIO_ENDS
from rnnserve.models import arrays
from rnnserve.models.served import ServedModel
from rnnserve.streams import samples
from rnnserve.streams.intake import wrong_axes
from rnnserve.streams.pending import PendingStep
from rnnserve.wire.problems import Problem

ERROR_BYTES = 256  # what one stream's refusal may take in a reply


def admit(served: ServedModel, step: PendingStep) -> None:
    """Check its inputs, and reserve the memory for its work and its reply."""
    first = step.served
    if first is served:
        return
    if step.is_abandoned:  # so its memory has been released for good
        raise Problem("overloaded", "the step's caller has gone")
    _check_inputs(served, step)
    if first is None:
        reserve(served, step)
        if served.frames.audio:
            samples.take_as_samples(step)
        step.served = served
        return
    served.checked_step_cost(step.steps, step.rows)
    if _reply_form(first) != _reply_form(served):
        raise Problem(
            "version_conflict",
            f"version {served.version} gives outputs of another shape than the request's other "
            "streams do: step its streams in a request of their own",
        )


def _reply_form(served: ServedModel) -> tuple[object, ...]:
    frames = served.frames
    return frames.output_name, frames.output, frames.further_outputs, frames.audio is None


def reserve(served: ServedModel, step: PendingStep) -> None:
    rows = step.rows
    cost = served.checked_step_cost(step.steps, rows)
    requester = step.requester
    step.reply_values = rows * served.frames.most_values(step.steps)
    for_reply = arrays.reply_bytes(step.reply_values, requester.encoding, step.output_dtype)
    requester.memory.add_now(cost.nbytes + for_reply + rows * ERROR_BYTES)


def _check_inputs(served: ServedModel, step: PendingStep) -> None:
    frames = served.frames.inputs
    if step.inputs.keys() != frames.keys():
        served.check_input_keys(step.inputs)
    if served.frames.audio:
        return
    if step.ending:
        raise Problem("invalid_request", ONLY_AUDIO_ENDS)
    x = step.inputs["x"]
    if x.ndim == 2 and x.dtype.kind == "f" and step.steps:  # as samples would be
        raise wrong_axes("TS", x.shape) if step.is_many else wrong_axes("T", x.shape[:1])
    if not step.steps:  # nested lists cannot show the width of an empty chunk
        return
    for name, frame in frames.items():
        shape = step.inputs[name].shape[2:]
        if shape != frame.shape:
            expected = f"{frame.shape[0]} numbers a step" if frame.shape else "ids"
            got = shape[0] if shape else "ids"
            raise Problem("invalid_tensor", f"{name} must hold {expected}, got {got}")
