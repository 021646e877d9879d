"""What a caller chooses about a generation."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, NotRequired, TypedDict, get_args

import numpy as np

from rnncell.errors import TensorError
from rnncell.model.signature import Array

Feedback = Literal["value", "argmax", "sample"]
Integers = Sequence[int] | Array

MOST_STOP_IDS = 1024
_SEEDS = 2**64


class GenerateArguments(TypedDict):
    """The keywords of `generate`. See `GenerationOptions`."""

    feedback: NotRequired[Feedback]
    temperature: NotRequired[float | None]
    top_k: NotRequired[int | None]
    seed: NotRequired[int | Integers | None]
    stop: NotRequired[Integers | None]
    feedback_to: NotRequired[Integers | None]
    known: NotRequired[object]


@dataclass(frozen=True)
class GenerationOptions:
    steps: int
    feedback: Feedback = "value"
    temperature: float | None = None  # 1 if absent; 0 takes the best id
    top_k: int | None = None
    seed: int | Integers | None = None  # one for each row, or an integer that gives row i seed + i
    stop: Integers | None = None  # ids that end a row
    feedback_to: Integers | None = None  # the input's columns that are fed; all if absent
    known: object = None  # the other columns, for each step after the first

    def __post_init__(self) -> None:
        _check_count("steps", self.steps)
        if self.feedback not in get_args(Feedback):
            got = f"{self.feedback!r:.60}"
            raise TensorError(f"feedback must be 'value', 'argmax' or 'sample', got {got}")
        if self.feedback != "sample" and (self.temperature is not None or self.top_k is not None):
            raise TensorError("temperature and top_k need feedback='sample'")
        if self.top_k is not None:
            _check_count("top_k", self.top_k)
        if self.temperature is not None and not _is_temperature(self.temperature):
            raise TensorError(f"temperature must be 0 or more, got {self.temperature!r:.60}")

    def stop_ids(self) -> Array:
        ids = integers("stop", () if self.stop is None else self.stop, 2**63)
        if len(ids) > MOST_STOP_IDS:
            raise TensorError(f"stop may list {MOST_STOP_IDS} ids, got {len(ids)}")
        return ids

    def seeds(self, rows: int) -> Array:
        """One for each row."""
        seed: object = secrets.randbits(64) if self.seed is None else self.seed
        if isinstance(seed, Integral):
            return integers("seed", [seed], _SEEDS) + np.arange(rows)
        seeds = integers("seed", seed, _SEEDS)
        if len(seeds) != rows:
            raise TensorError(f"seed must be one integer or {rows}, got {len(seeds)}")
        return seeds


def integers(name: str, values: object, limit: int) -> Array:
    """A list of integers from 0 up to `limit`, as the bits of int64."""
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, Sequence) or not all(map(_is_integer, values)):
        raise TensorError(f"{name} must list integers, got {values!r:.60}")
    if values and not (min(values) >= 0 and max(values) < limit):
        raise TensorError(f"{name} must be from 0 to {limit - 1}, got {values!r:.60}")
    return np.array(values, np.uint64).view(np.int64)


def _is_integer(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def _is_temperature(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _check_count(name: str, value: int) -> None:
    if not _is_integer(value) or value < 1:
        raise TensorError(f"{name} must be an integer of 1 or more, got {value!r:.60}")
