"""From other frameworks' gate orders and pairs of biases to the native ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The gates' letters are those of `descriptor.GATES`, which holds the native order.
TORCH_GATES = {"rnn": "h", "lstm": "ifgo", "gru": "run"}
KERAS_GATES = {"rnn": "h", "lstm": "ifgo", "gru": "urn"}
ONNX_GATES = {"rnn": "h", "lstm": "iofg", "gru": "urn"}


def gate_places(order: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each gate of `wanted` stands in `order`."""
    return [order.index(gate) for gate in wanted]


def reorder_gates(
    array: NDArray[Any], order: Sequence[str], wanted: Sequence[str], axis: int = -1
) -> NDArray[Any]:
    """A copy, with the gates' blocks along `axis` moved from one order to another."""
    blocks = np.split(array, len(order), axis)
    return np.concatenate([blocks[place] for place in gate_places(order, wanted)], axis)


def merge_biases(
    input_bias: NDArray[Any], recurrent_bias: NDArray[Any], linear_before_reset: bool
) -> dict[str, NDArray[Any]]:
    """The native `b`, which is the sum of the two, and `b_x` where the cell has one.

    In a GRU with `linear_before_reset`, the reset gate scales the candidate's recurrent bias. So
    that one stays apart, as `b_x`. The candidate is the last of three gates in every order.
    """
    with np.errstate(over="ignore"):  # the weights' own check reports it
        total = input_bias + recurrent_bias
    if not linear_before_reset:
        return {"b": total}
    candidate = slice(len(total) // 3 * 2, None)
    total[candidate] = input_bias[candidate]
    return {"b": total, "b_x": recurrent_bias[candidate].copy()}
