"""A module's `forward` on the engine, one layer after another.

A call that is malformed is declined like any other, so that PyTorch raises its own error.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rnncell.torch.batches import DenseBatch, PackedBatch
from rnncell.torch.cells import cell_for
from rnncell.torch.eligibility import suits_engine
from rnncell.torch.layer import EngineCall

States = Sequence[Tensor]  # h, and an LSTM's c. Empty where the caller gave none.
Outcome = tuple[Any, States]

# The engine pads a packed batch. Past this many times its size, PyTorch's way is leaner.
_MOST_PADDING = 16
# A shorter call, such as one step of a decoder, does not repay comparing all the weights.
_FEWEST_STEPS = 4


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(module: nn.RNNBase, input: Any, hx: Any) -> tuple[Any, Any] | None:
    """What the module's `forward` returns, or None to leave the call to PyTorch."""
    is_lstm = module.mode == "LSTM"
    if hx is None:
        states = []
    elif not is_lstm:
        states = [hx]
    elif isinstance(hx, tuple | list) and len(hx) == 2:
        states = list(hx)
    else:
        return None
    is_packed = isinstance(input, PackedSequence)
    if not suits_engine([input.data if is_packed else input, *states]):
        return None

    outcome = (_run_packed if is_packed else _run_dense)(module, input, states)
    if outcome is None:
        return None
    y, final = outcome
    return y, tuple(final) if is_lstm else final[0]


def _run_dense(module: nn.RNNBase, x: Tensor, states: States) -> Outcome | None:
    if x.dim() == 2:
        if any(state.dim() != 2 for state in states):
            return None
        states = [state.unsqueeze(1) for state in states]
        outcome = _run_layers(module, DenseBatch(len(x), 1), x.unsqueeze(1), states)
        return outcome and (outcome[0].squeeze(1), [state.squeeze(1) for state in outcome[1]])
    if x.dim() != 3:
        return None
    if module.batch_first:
        x = x.transpose(0, 1)
    outcome = _run_layers(module, DenseBatch(x.shape[0], x.shape[1]), x, states)
    if outcome and module.batch_first:
        return outcome[0].transpose(0, 1), outcome[1]
    return outcome


def _run_packed(module: nn.RNNBase, x: PackedSequence, states: States) -> Outcome | None:
    sizes = x.batch_sizes.numpy()
    frames = sizes.sum()
    if x.data.dim() != 2 or frames == 0 or frames != len(x.data) or (np.diff(sizes) > 0).any():
        return None
    if len(sizes) * sizes[0] > _MOST_PADDING * frames or sizes[-1] < 1:
        return None
    if any(state.dim() != 3 or state.shape[1] != sizes[0] for state in states):
        return None
    states = _reordered(states, x.sorted_indices)
    outcome = _run_layers(module, PackedBatch(x.batch_sizes), x.data, states)
    if outcome is None:
        return None
    y = PackedSequence(outcome[0], x.batch_sizes, x.sorted_indices, x.unsorted_indices)
    return y, _reordered(outcome[1], x.unsorted_indices)


def _reordered(states: States, order: Tensor | None) -> States:
    return states if order is None else [state.index_select(1, order) for state in states]


def _run_layers(module: nn.RNNBase, batch: DenseBatch, x: Tensor, states: States) -> Outcome | None:
    """x is time-major, and each state is (layers * directions, N, width)."""
    directions = 2 if module.bidirectional else 1
    shapes = _state_shapes(module, module.num_layers * directions, batch.size)
    if batch.steps < _FEWEST_STEPS or batch.size == 0 or x.shape[-1] != module.input_size:
        return None
    if states and [state.shape for state in states] != shapes:
        return None
    if not all(np.isfinite(tensor.numpy(force=True)).all() for tensor in (x, *states)):
        return None  # where NaN and infinity spread to is PyTorch's to say

    # This list is what PyTorch's kernel would get, after pruning, parametrizations and the like.
    module._update_flat_weights()
    weights: list[Any] = module._flat_weights
    if not suits_engine(weights):
        return None
    count = len(weights) // module.num_layers
    names = module._flat_weights_names[:count]
    by_layer = list(batched(weights, count, strict=True))
    cells = []
    for layer, own in enumerate(by_layer):
        cell = cell_for(module, layer, dict(zip(names, own, strict=True)))
        if cell is None:
            return None
        cells.append(cell)

    call = EngineCall(module.mode, batch, names)
    states = states or [x.new_zeros(shape) for shape in shapes]
    finals = []
    for layer, cell in enumerate(cells):
        if layer and module.dropout:
            x = torch.dropout(x, module.dropout, module.training)
        initial = [state.narrow(0, layer * directions, directions) for state in states]
        x, *final = call.run(cell, [x, *initial, *by_layer[layer]])
        finals.append(final)
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _state_shapes(module: nn.RNNBase, count: int, batch: int) -> list[tuple[int, int, int]]:
    h = (count, batch, module.proj_size or module.hidden_size)
    c = (count, batch, module.hidden_size)
    return [h, c] if module.mode == "LSTM" else [h]
