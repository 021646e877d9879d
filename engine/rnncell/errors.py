"""The engine's refusals. Each says what was expected and what came."""

from collections.abc import Collection, Iterable
from typing import Any

from pydantic import ValidationError


class Error(Exception):
    """The base of every refusal."""


class DescriptorError(Error):
    """A descriptor's fields are wrong or contradict each other."""

    @classmethod
    def summarizing(cls, error: ValidationError) -> DescriptorError:
        causes = []
        for fault in error.errors():
            field = ".".join(map(str, fault["loc"]))
            cause = fault["msg"].removeprefix("Value error, ")
            if field and fault["type"] not in ("missing", "extra_forbidden", "value_error"):
                cause += f", got {fault['input']!r:.60}"
            causes.append(f"{field}: {cause}" if field else cause)
        return cls("invalid descriptor: " + "; ".join(causes))


class TensorError(Error):
    """A tensor or an argument has the wrong name, shape, type or values."""


class UnknownTensorError(TensorError):
    """A name is none of the model's inputs or outputs."""


class FrameError(TensorError):
    """Some streams of a step had a bad frame, and did not move. The others did.

    `causes` has a message for each such stream's row. `out` is the result, with zeros for them.
    `ended` lists those among the rows whose audio had ended before.
    """

    def __init__(self, causes: dict[int, str], out: Any, ended: Collection[int] = ()) -> None:
        super().__init__(causes, out, ended)  # so that it can be pickled
        self.causes = causes
        self.out = out
        self.ended = ended

    def __str__(self) -> str:
        row, cause = next(iter(self.causes.items()))
        return f"stream {row}: {cause}" if self.out.shape[1] > 1 else cause


class StateError(Error):
    """The call came too early: weights are not set, or a tensor is not bound."""


class UnsupportedError(Error):
    """The cell, or the machine, cannot do what was asked."""


class ModelFileError(Error):
    """A file is damaged, or holds something that cannot be served as it is."""


class CancelledError(Error):
    """The call was stopped by a `Cancellation`."""


class LimitError(Error):
    """A graph needs more time or memory than it may take."""


class BusyError(LimitError):
    """Calls that ran at the same time filled a graph's memory. This one may succeed alone."""


class BlockingWarning(UserWarning):
    """A block size did not divide its axis and was replaced."""


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names for a refusal, bounded since they may come from a file or a request."""
    quoted = [f"{name!r:.260}" for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
