"""The kinds of pass."""

from collections.abc import Collection
from typing import Literal

from rnncell.errors import TensorError

Kind = Literal["forward", "backward_data", "backward_weights", "backward"]

# Whether each kind of backward takes the gradients of the data, and of the weights.
BACKWARD_KINDS = {
    "backward_data": (True, False),
    "backward_weights": (False, True),
    "backward": (True, True),
}

# `Cell.backward` has shorter names for them.
WantedGradients = Literal["data", "weights", "all"]
KIND_THAT_GIVES = {"data": "backward_data", "weights": "backward_weights", "all": "backward"}


def check_kind(kind: object, known: Collection[str]) -> None:
    if not isinstance(kind, str) or kind not in known:
        raise TensorError(f"kind must be one of {', '.join(known)}, got {kind!r}")
