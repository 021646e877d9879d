"""A cell for each layer of a module, which always holds that layer's present weights."""

from collections.abc import Mapping
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from rnncell.cell import Cell
from rnncell.cpu.runtime.threads import available_cpus
from rnncell.errors import DescriptorError, TensorError
from rnncell.model.descriptor import Descriptor

_MODES = {
    "RNN_TANH": {"kind": "rnn"},
    "RNN_RELU": {"kind": "rnn", "activation": "relu"},
    "LSTM": {"kind": "lstm"},
    "GRU": {"kind": "gru"},
}
_CPUS = available_cpus()

# By module, and then by layer. Kept outside the modules, so that copies and pickles hold none.
_latest: WeakKeyDictionary[nn.Module, dict[int, Cell]] = WeakKeyDictionary()


def cell_for(module: nn.RNNBase, layer: int, weights: Mapping[str, Tensor]) -> Cell | None:
    """None if the engine refuses the sizes or the weights, as it does where they hold NaN.

    The weights are compared by value, since a change through `.data` leaves no other trace. New
    ones get a new cell, so a backward that is still to come keeps those of its forward.
    """
    arrays = {name: weight.numpy(force=True) for name, weight in weights.items()}
    directions = 2 if module.bidirectional else 1
    output_size = directions * (module.proj_size or module.hidden_size)
    cells = _latest.setdefault(module, {})
    try:
        blank = _blank_cell(
            module.mode,
            output_size if layer else module.input_size,
            module.hidden_size,
            module.proj_size,
            module.bidirectional,
            min(torch.get_num_threads(), _CPUS),
        )
        cell = cells.get(layer)
        if cell is None or cell.descriptor is not blank.descriptor or not cell.holds(arrays):
            cell = blank.with_weights(arrays)
            cells[layer] = cell
    except DescriptorError, TensorError:
        return None
    return cell


@lru_cache(64)
def _blank_cell(
    mode: str, input_size: int, hidden_size: int, proj_size: int, bidirectional: bool, threads: int
) -> Cell:
    """It has no weights, and lends its plans to all layers of this shape."""
    descriptor = Descriptor(
        **_MODES[mode],
        input_size=input_size,
        hidden_size=hidden_size,
        projection_size=proj_size or None,
        direction="bidirectional" if bidirectional else "forward",
    )
    return Cell(descriptor, threads)
