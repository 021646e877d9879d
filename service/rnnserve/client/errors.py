"""The client's errors, with a class for each way to recover."""

from collections.abc import Mapping
from typing import Any

from rnnserve.wire.tensors import Array


class ClientError(Exception):
    """The base of them all, exported as `Error`.

    `problem` has the server's problem details, and is empty where the server gave none.
    """

    def __init__(self, message: str, problem: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.problem = dict(problem or {})

    @property
    def code(self) -> str | None:
        return self.problem.get("code")

    @property
    def status(self) -> int | None:
        return self.problem.get("status")


class Invalid(ClientError):
    """The request is wrong or past a limit, and would be refused again."""


class Unauthorized(ClientError):
    """The key is missing, wrong, or not allowed to do this."""


class NotFound(ClientError):
    """There is no such cell, tensor or open stream."""


class Conflict(ClientError):
    """The name is taken, or the weights, `seq` or epoch are not what the request expects."""


class Gone(ClientError):
    """The stream has expired or was lost."""


class Unavailable(ClientError):
    """The server stayed out of reach or overloaded. The request may have taken effect."""


class StepsFailed(ClientError):
    """Some streams of a step on many have not advanced. `errors` says why, by their index.

    The other streams have advanced, and `out` holds their outputs.
    """

    def __init__(self, out: Array, errors: dict[int, ClientError]) -> None:
        index, first = next(iter(errors.items()))
        super().__init__(f"{len(errors)} of {out.shape[1]} streams failed; at {index}: {first}")
        self.out = out
        self.errors = errors

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.out, self.errors)


_STATUSES_OF_ERROR = {
    Invalid: (400, 413, 415, 422, 431),
    Unauthorized: (401, 403),
    NotFound: (404,),
    Conflict: (409,),
    Gone: (410,),
    Unavailable: (429, 502, 503, 504),
}


def from_problem(problem: Mapping[str, Any]) -> ClientError:
    for kind, statuses in _STATUSES_OF_ERROR.items():
        if problem["status"] in statuses:
            return kind(problem["detail"], problem)
    return ClientError(problem["detail"], problem)
