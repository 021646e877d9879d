"""How one model's output reaches its input, for one choice of options."""

from typing import NamedTuple

import numpy as np

from rnncell.errors import TensorError, UnsupportedError, listed
from rnncell.generation.options import GenerationOptions, integers
from rnncell.model.signature import Array, StreamSignature, TensorSpec, width_of

_LARGEST_ID = 2**24 - 1  # that a graph's frames, which are float32, hold exactly
_NO_COLUMNS = np.empty(0, np.int64)


class FeedbackWiring(NamedTuple):
    x: TensorSpec  # one frame; an id has no axes
    out: TensorSpec
    gives_ids: bool  # whether the generation does
    fed_columns: Array  # none if the model takes ids
    known_columns: Array
    id_limit: int
    stop: Array


def wire(signature: StreamSignature, options: GenerationOptions) -> FeedbackWiring:
    """Refuses a model whose output cannot be its input in this way."""
    x, out = _main_frames(signature)
    if options.feedback == "sample" and not out.shape:
        raise TensorError("this model gives ids, and sampling needs scores: leave out its argmax")
    gives_ids = options.feedback != "value" or not out.shape
    stop = options.stop_ids()
    if len(stop) and not gives_ids:
        raise TensorError("stop lists ids, so it needs feedback='argmax' or 'sample'")

    if x.shape:
        fed, known = _columns(x, out, options)
        return FeedbackWiring(x, out, gives_ids, fed, known, len(fed), stop)
    if not gives_ids:
        raise TensorError("this model takes ids, so it needs feedback='argmax' or 'sample'")
    if options.feedback_to is not None or options.known is not None:
        raise TensorError("this model takes ids, which have no columns for feedback_to or known")
    id_limit = x.vocabulary_size or _LARGEST_ID + 1
    return FeedbackWiring(x, out, gives_ids, _NO_COLUMNS, _NO_COLUMNS, id_limit, stop)


def _main_frames(signature: StreamSignature) -> tuple[TensorSpec, TensorSpec]:
    frames = signature.frames
    main, *further = frames.inputs
    out = frames.outputs[frames.main_output]
    if signature.audio:
        cause = "it frames audio"
    elif further:
        cause = f"each step also needs {listed(further)}"
    elif out.shape and out.dtype != "float32":
        cause = "it gives several integers at each step"
    else:
        return frames.inputs[main], out
    raise UnsupportedError(f"this model cannot generate: {cause}")


def _columns(x: TensorSpec, out: TensorSpec, options: GenerationOptions) -> tuple[Array, Array]:
    """Those that are fed, and the others."""
    width = width_of(x)
    if options.feedback_to is None:
        fed = np.arange(width)
    else:
        fed = integers("feedback_to", options.feedback_to, width)
    is_known = np.ones(width, bool)
    is_known[fed] = False
    known = np.flatnonzero(is_known)

    if not len(fed) or len(fed) + len(known) != width:
        raise TensorError("feedback_to must name one column or more, each once")
    if out.shape and len(fed) != width_of(out):
        raise TensorError(
            f"the model gives {width_of(out)} numbers a step, but {len(fed)} of its input's "
            f"{width} columns are fed: feedback_to must name one for each"
        )
    if len(known) and options.known is None and options.steps > 1:
        raise TensorError(f"known must hold the {len(known)} columns that are not fed back")
    if not len(known) and options.known is not None:
        raise TensorError("every column is fed back, so none is left for known: see feedback_to")
    return fed, known
