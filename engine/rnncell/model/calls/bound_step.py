"""One step of a model, in a form that compiled code can take again and again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Arrays = tuple[NDArray[Any] | None, ...]


@dataclass(frozen=True, kw_only=True)
class BoundStep:
    """A kernel with all its arguments. Only the thread that bound it may run it.

    Each call reads `x`, writes `out`, and carries the states on. Both have a row for each stream.
    """

    kernel: int  # its address
    arrays: tuple[Arrays, Arrays]  # its first argument, in turns: states may swap their memory
    words: tuple[int, ...]  # its other arguments
    x: NDArray[Any]
    out: NDArray[Any]
    failures: NDArray[Any] | None = None  # (streams, causes): not zero where a frame was refused
    causes: Sequence[str] = ()
    kept: object = None  # what the words point into
