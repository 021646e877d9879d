"""The one place where any exception becomes a refusal that a caller can read."""

import logging

from anyio import BrokenWorkerProcess

import rnncell
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

_CODE_OF_ERROR = {
    rnncell.DescriptorError: "invalid_descriptor",
    rnncell.UnknownTensorError: "invalid_request",
    rnncell.TensorError: "invalid_tensor",
    rnncell.ModelFileError: "invalid_file",
    rnncell.UnsupportedError: "unsupported",
}


def as_problem(error: Exception) -> Problem:
    """For an error that goes no further. It loses its traceback."""
    problem = _problem_for(error)
    _let_frames_go(error)
    return problem


def _let_frames_go(error: BaseException | None) -> None:
    """They hold a request's tensors. One that also holds the error would outlast the request."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__


def _problem_for(error: Exception) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, rnncell.BusyError):
        return Problem("overloaded", f"{error} (max_graph_bytes)")
    if isinstance(error, rnncell.LimitError):
        return Problem("limit_exceeded", f"{error} (graph_timeout, max_graph_bytes)")
    for kind, code in _CODE_OF_ERROR.items():
        if isinstance(error, kind):
            return Problem(code, str(error))
    if isinstance(error, MemoryError | BrokenWorkerProcess):  # which the system ends for memory
        return Problem("overloaded", "the server has too little memory for this request now")
    log.error("a request failed unexpectedly", exc_info=error)
    return Problem("internal_error", "the server failed unexpectedly; its log has the cause")
