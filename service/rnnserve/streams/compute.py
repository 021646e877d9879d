"""The arithmetic of one batch: rows and their records in, outputs and new records out."""

import numpy as np

from rnnserve import arrays
from rnnserve.model import Model
from rnnserve.problems import Problem
from rnnserve.streams.records import split_rows
from rnnserve.streams.rows import Form, Row, chunks_of, stacked
from rnnserve.wire.tensors import Array

_FITS_EVERY_TYPE = np.float32(65_504)  # float16's largest
_ATTENTION_FRAME = np.dtype((np.float32, (1,)))


def check_fit(model: Model, form: Form) -> None:
    """Refuse a request that would make the engine refuse its whole batch."""
    d = model.descriptor
    if form.steps and form.width != model.input_width:
        expected = "ids" if d.takes_ids else f"{model.input_width} numbers a step"
        got = "ids" if form.width is None else form.width
        raise Problem("invalid_tensor", f"x must hold {expected}, got {got}")
    if form.has_attention != d.attention:
        verb = "needs" if d.attention else "takes no"
        raise Problem("invalid_tensor", f"this cell {verb} attention")
    if d.max_steps and form.steps > d.max_steps:
        raise Problem("invalid_tensor", f"x has {form.steps} steps, but max_steps is {d.max_steps}")
    model.check_limits(form.steps, form.streams)
    if (first := form.model) is None:
        form.model = model
    elif (first.output_name, first.output_frame) != (model.output_name, model.output_frame):
        raise Problem(
            "version_conflict",
            f"version {model.version} gives outputs of another shape than the request's other "
            "streams do: step its streams in a request of their own",
        )


def advance(model: Model, rows: list[Row], records: list[bytes]) -> list[bytes]:
    """Give each row its `out` or its `error`, and return the records that would follow."""
    lengths = [row.length for row in rows]
    steps = max(lengths)
    ragged = None if lengths.count(steps) == len(rows) else lengths
    x = _valid_input(model, rows, stacked([row.x for row in rows], steps, model.input_frame))
    attention = None
    if model.descriptor.attention:
        attention = stacked([row.attention for row in rows], steps, _ATTENTION_FRAME)
        _fail(rows, ~np.isfinite(attention), arrays.not_finite("attention"))
    layout = model.records
    earlier = layout.states(records)
    result = model.cell.forward_time_major(x, *layout.unpack(earlier), ragged, attention)

    if not arrays.is_finite(states := layout.join(result.h_n, result.c_n)):
        _fail(rows, ~np.isfinite(states), arrays.overflowed("the state"))
    out = result.out
    if out.dtype.kind == "f" and np.count_nonzero(np.abs(out) <= _FITS_EVERY_TYPE) < out.size:
        largest = np.array([[row.form.largest_output] for row in rows])
        _fail(rows, ~(np.abs(out) <= largest), arrays.overflowed(model.output_name))

    outputs = chunks_of(out, ragged)
    for row, output in zip(rows, outputs, strict=True):
        row.out = output
    progress, later = [row.progress for row in rows], split_rows(states.swapaxes(0, 1))
    return list(map(layout.after_step, records, progress, earlier, later, outputs))


def _valid_input(model: Model, rows: list[Row], x: Array) -> Array:
    """Bad rows fail, and run all the same: the engine keeps rows apart."""
    if model.vocabulary_size is None:
        if not arrays.is_finite(x):
            _fail(rows, ~np.isfinite(x), arrays.not_finite("x"))
        return x
    unknown = (x < 0) | (x >= model.vocabulary_size)
    detail = f"x must hold ids from 0 to {model.vocabulary_size - 1}"
    _fail(rows, unknown, Problem("invalid_tensor", detail))
    return np.where(unknown, 0, x)


def _fail(rows: list[Row], is_bad: Array, problem: Problem) -> None:
    """`is_bad` has the rows on its second axis."""
    for i in np.flatnonzero(is_bad.any(axis=(0, *range(2, is_bad.ndim)))):
        rows[i].error = rows[i].error or problem
