"""Runs the compiled loop, around a model's own kernel or around its `step`."""

import numpy as np

from rnncell.cancellation import this_thread
from rnncell.cpu.generating import loop
from rnncell.errors import CancelledError, TensorError
from rnncell.generation.options import GenerationOptions
from rnncell.generation.wiring import FeedbackWiring
from rnncell.model.calls.bound_step import Arrays, BoundStep
from rnncell.model.signature import Array, Model, width_of


def run_loop(
    model: Model,
    wiring: FeedbackWiring,
    options: GenerationOptions,
    states: Array,
    latest: Array,
    known: Array | None,
) -> tuple[Array, Array]:
    """The time-major output and its lengths. `latest` is each row's output at `states`."""
    rows = len(states)
    running = np.ones(rows, np.int64)
    step_lengths = running if len(wiring.stop) else None  # so that stopped rows cost nothing
    bound = model.bound_step(states, step_lengths) if rows and options.steps > 1 else None
    step = bound or _frames_only(wiring, rows)
    step.out[...] = latest.reshape(step.out.shape)

    arrays = _arrays(step, wiring, options, running, known)
    sizes = _sizes(step, wiring, options, model.gives_probabilities)
    in_order = tuple(vars(arrays).values())
    if bound:
        status = loop.generate.run(in_order, sizes, 0, sizes.steps)
    else:
        status = _run_in_python(model, step, states, step_lengths, in_order, sizes)
    _raise_for(status, step, wiring, arrays.ids)
    return arrays.ids if wiring.gives_ids else arrays.values, arrays.lengths


def _frames_only(wiring: FeedbackWiring, rows: int) -> BoundStep:
    """For a model that Python steps."""
    return BoundStep(
        kernel=0,
        arrays=((), ()),
        words=(),
        x=np.zeros((rows, *map(int, wiring.x.shape)), wiring.x.dtype),
        out=np.zeros((rows, *map(int, wiring.out.shape)), wiring.out.dtype),
    )


def _run_in_python(
    model: Model,
    step: BoundStep,
    states: Array,
    step_lengths: Array | None,
    arrays: Arrays,
    sizes: loop.LoopSizes,
) -> int:
    signature = model.stream_signature
    frames = signature.frames
    status = loop.generate.run(arrays, sizes, 0, 1)
    for index in range(1, sizes.steps):
        if status != loop.GOES_ON:
            break
        lengths = None if step_lengths is None else step_lengths.tolist()
        out = model.step({frames.main_input: step.x[None]}, states, lengths)
        step.out[...] = signature.named_outputs(out[0])[frames.main_output]
        status = loop.generate.run(arrays, sizes, index, index + 1)
    return status


def _arrays(
    step: BoundStep,
    wiring: FeedbackWiring,
    options: GenerationOptions,
    running: Array,
    known: Array | None,
) -> loop.LoopArrays:
    rows = len(running)
    width = width_of(wiring.out)
    temperature = 1 if options.temperature is None else options.temperature
    return loop.LoopArrays(
        x=step.x,
        x_ids=step.x if step.x.dtype == np.int64 else None,
        out=step.out,
        out_ids=step.out if step.out.dtype == np.int64 else None,
        values=None if wiring.gives_ids else np.zeros((options.steps, rows, width), np.float32),
        ids=np.zeros((options.steps, rows), np.int64) if wiring.gives_ids else None,
        lengths=np.zeros(rows, np.int64),
        running=running,
        fed_columns=wiring.fed_columns,
        known_columns=wiring.known_columns,
        known=known,
        stop=wiring.stop,
        seeds=options.seeds(rows),
        temperature=np.array([temperature], np.float64),
        logits=np.empty(width),
        heap=np.empty(width),
        addresses=np.array([_addresses(arrays) for arrays in step.arrays], np.int64),
        words=np.array(step.words, np.int64),
        failures=step.failures,
    )


def _addresses(arrays: Arrays) -> list[int]:
    return [0 if array is None else array.ctypes.data for array in arrays]


def _sizes(
    step: BoundStep, wiring: FeedbackWiring, options: GenerationOptions, gives_probabilities: bool
) -> loop.LoopSizes:
    width = width_of(wiring.out)
    return loop.LoopSizes(
        feedback=_feedback(wiring, options),
        steps=int(options.steps),
        rows=len(step.x),
        x_width=width_of(wiring.x),
        out_width=width,
        fed_count=len(wiring.fed_columns),
        known_count=len(wiring.known_columns),
        stop_count=len(wiring.stop),
        id_limit=wiring.id_limit,
        top_k=int(options.top_k) if options.top_k and options.top_k < width else 0,
        gives_probabilities=int(gives_probabilities),
        cancel_flag=this_thread.flag_address,
        kernel=step.kernel,
        array_count=len(step.arrays[0]),
        word_count=len(step.words),
        failure_count=0 if step.failures is None else step.failures.size,
    )


def _feedback(wiring: FeedbackWiring, options: GenerationOptions) -> int:
    if not wiring.gives_ids:
        return loop.VALUES
    if not wiring.out.shape:
        return loop.GIVEN_ID
    is_random = options.feedback == "sample" and options.temperature != 0
    return loop.SAMPLED_ID if is_random else loop.BEST_ID


def _raise_for(status: int, step: BoundStep, wiring: FeedbackWiring, ids: Array) -> None:
    if status == loop.CANCELLED:
        raise CancelledError("the call was cancelled")
    if status == loop.NOT_FINITE:
        raise TensorError("the model's output gives no id: it holds NaN, infinity or a negative id")
    if status == loop.ID_TOO_LARGE:
        raise TensorError(
            f"the model gave the id {ids.max()}, but takes only 0 to {wiring.id_limit - 1}"
        )
    if status == loop.FRAME_REFUSED:
        assert step.failures is not None
        row, cause = np.argwhere(step.failures)[0].tolist()
        raise TensorError(f"row {row} cannot take its own output: {step.causes[cause]}")
