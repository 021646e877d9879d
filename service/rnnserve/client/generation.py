"""A generation's options and result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from rnnserve.client import messages
from rnnserve.client.messages import Message
from rnnserve.wire.generation import Feedback
from rnnserve.wire.tensors import Array


class GenerateKeywords(TypedDict, total=False):
    feedback: Feedback  # "value" if absent
    temperature: float | None
    top_k: int | None
    seed: ArrayLike | None  # one for each row, or an integer that gives row i seed + i
    stop: ArrayLike | None  # ids that end a row
    feedback_to: ArrayLike | None  # the input's columns that are fed back
    known: ArrayLike | None  # the other columns, for each step after the first


@dataclass(slots=True, eq=False)
class GenerateResult:
    """`lengths` counts each row's steps, with the id that stopped it. The rest of `out` is zero."""

    out: Array
    lengths: Array
    version: str


def generation_fields(steps: int, options: Mapping[str, Any]) -> Message:
    for name in options.keys() - GenerateKeywords.__optional_keys__:
        raise TypeError(f"generate() got an unexpected keyword argument {name!r}")
    fields = messages.given(steps=steps, **options)
    for name in fields.keys() & {"seed", "stop", "feedback_to"}:
        fields[name] = _plain(fields[name])
    return fields | messages.arrays(known=options.get("known"))


def _plain(value: object) -> object:
    """Without numpy, which would round a list of large seeds."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def generated(reply: Message) -> GenerateResult:
    out = messages.tensor(reply["out"])
    return GenerateResult(out, messages.tensor(reply["lengths"]), reply["version"])
