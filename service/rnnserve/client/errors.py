"""The client's errors, with a class for each way to recover."""

from collections.abc import Mapping
from typing import Any

from rnnserve.wire.tensors import Array


class Error(Exception):
    """`problem` has the server's problem details, and is empty where the server gave none."""

    def __init__(self, message: str, problem: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.problem = dict(problem or {})

    @property
    def code(self) -> str | None:
        return self.problem.get("code")

    @property
    def status(self) -> int | None:
        return self.problem.get("status")


class Invalid(Error):
    """The request is wrong or past a limit, and would be refused again."""


class Unauthorized(Error):
    """The key is missing, wrong, or not allowed to do this."""


class NotFound(Error):
    """There is no such cell, tensor or open stream."""


class Conflict(Error):
    """The name is taken, or the weights, `seq` or epoch are not what the request expects."""


class Gone(Error):
    """The stream has expired or was lost."""


class Unavailable(Error):
    """The server stayed out of reach or overloaded. The request may have taken effect."""


class StepsFailed(Error):
    """Of a step on many streams: those in `errors`, by index, have not moved. The others have."""

    def __init__(self, out: Array, errors: dict[int, Error]) -> None:
        index, first = next(iter(errors.items()))
        super().__init__(f"{len(errors)} of {out.shape[1]} streams failed; at {index}: {first}")
        self.out, self.errors = out, errors

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.out, self.errors)


_STATUSES_OF_ERROR = {
    Invalid: (400, 413, 415, 422),
    Unauthorized: (401, 403),
    NotFound: (404,),
    Conflict: (409,),
    Gone: (410,),
    Unavailable: (429, 502, 503, 504),
}


def from_problem(problem: Mapping[str, Any]) -> Error:
    kinds = (kind for kind, each in _STATUSES_OF_ERROR.items() if problem["status"] in each)
    return next(kinds, Error)(problem["detail"], problem)
