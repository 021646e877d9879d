"""PyTorch's names for a cell's weights, and the conversions to and from the native ones."""

from collections.abc import Collection, Mapping

import numpy as np

from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.layers import Shapes
from rnncell.model.number_types import Floats
from rnncell.model.tensors import TORCH_NAME, weight_shapes

_NATIVE = {"weight_ih": "w", "weight_hh": "r", "bias_ih": "b", "bias_hh": "b", "weight_hr": "wp"}
# Which gate of one order stands at each place of the other. Each is its own inverse.
_GATE_ORDER = {"rnn": [0], "lstm": [0, 2, 1, 3], "gru": [0, 1, 2]}
_FORGET_GATE = 1  # in PyTorch's order
_STRIP = 32  # rows transposed at a time: few enough that the lines being read stay in cache


def check_matches_torch(descriptor: Descriptor) -> None:
    """Refuse a cell that would compute something else than PyTorch does with the same weights."""
    one_stack = descriptor.num_layers == 1 or descriptor.directions == 1
    torch_values: dict[str, tuple[object, ...]] = {
        "direction": ("forward", "bidirectional"),
        "stacking": ("joined", "independent") if one_stack else ("joined",),
        "activation": ("tanh", "relu") if descriptor.kind == "rnn" else ("tanh",),
        "gate_activation": ("sigmoid",),
        "clip": (None,),
        "forget_bias": (0.0,),
        "peephole": (False,),
        "linear_before_reset": (True,),
        "attention": (False,),
    }
    for field, values in torch_values.items():
        if (value := getattr(descriptor, field)) not in values:
            raise TensorError(
                f"PyTorch's names do not fit this cell: its {field} is {value!r}, and PyTorch's "
                f"is {' or '.join(map(repr, values))}. Use the native names"
            )


class TorchNames:
    """The names of one PyTorch module: by default nn.LSTM's and its kin's, with biases.

    `like` may show that the module is an nn.LSTMCell or its kin, or was made with bias=False.
    """

    def __init__(self, descriptor: Descriptor, like: Collection[str] = ()) -> None:
        self._descriptor = descriptor
        self._native_shapes = weight_shapes(descriptor)
        given = [name for name in like if TORCH_NAME.fullmatch(name)]
        self._biased = not given or any(name.startswith("bias") for name in given)
        is_cell = bool(given) and all(name in _NATIVE for name in given)
        self._numbered = not is_cell or len(descriptor.scans) > 1
        self._tensors = {
            self._name(stem, scan): (stem, scan)
            for scan in descriptor.scans
            for stem, native in _NATIVE.items()
            if (native != "b" or self._biased) and (native != "wp" or descriptor.projection_size)
        }
        self._sources = {
            _NATIVE[stem] + scan.suffix: name for name, (stem, scan) in self._tensors.items()
        }
        self._biases = {
            native + scan.suffix: (native, scan)
            for scan in descriptor.scans
            for native in (("b", "b_x") if descriptor.kind == "gru" else ("b",))
        }

    @property
    def native_names(self) -> dict[str, str]:
        """The native tensor that each of PyTorch's goes into."""
        return {name: _NATIVE[stem] + scan.suffix for name, (stem, scan) in self._tensors.items()}

    @property
    def shapes(self) -> Shapes:
        return {name: self._native_shapes[to][::-1] for name, to in self.native_names.items()}

    def to_native(self, native: str, arrays: Mapping[str, Floats]) -> Floats:
        """One native tensor in its plain shape, from PyTorch's `arrays`. It keeps their strides."""
        if native not in self._biases:
            name = self._sources[native]
            return self._reordered(arrays[name], self._tensors[name][0]).T
        if not self._biased:
            return np.zeros(self._native_shapes[native], np.float32)
        stem, scan = self._biases[native]
        first, second = (arrays[self._name(half, scan)] for half in ("bias_ih", "bias_hh"))
        candidate = slice(2 * self._descriptor.hidden_size, None)
        if stem == "b_x":
            return second[candidate].copy()
        with np.errstate(over="ignore"):
            total = first + second
        if self._descriptor.kind == "gru":
            total[candidate] = first[candidate]
        return self._reordered(total, stem)

    def from_weights(self, plain: Mapping[str, Floats]) -> dict[str, Floats]:
        """New arrays that compute the same. `bias_ih` takes all that the two biases share."""
        arrays = self.from_gradients(plain)
        size = self._descriptor.hidden_size
        for name, (stem, _) in self._tensors.items():
            if stem == "bias_hh":
                arrays[name][: 2 * size if self._descriptor.kind == "gru" else None] = 0
            elif stem == "bias_ih" and self._descriptor.forget_bias:
                arrays[name].reshape(-1, size)[_FORGET_GATE] += self._descriptor.forget_bias
        return arrays

    def from_gradients(self, plain: Mapping[str, Floats]) -> dict[str, Floats]:
        """New arrays. Both biases get the gradient of their sum."""
        arrays = {}
        for name, (stem, scan) in self._tensors.items():
            arrays[name] = self._transposed(plain[_NATIVE[stem] + scan.suffix], stem)
            if stem == "bias_hh" and self._descriptor.kind == "gru":
                arrays[name][2 * self._descriptor.hidden_size :] = plain["b_x" + scan.suffix]
        return arrays

    def _name(self, stem: str, scan: Scan) -> str:
        if not self._numbered:
            return stem
        return f"{stem}_l{scan.layer}" + ("_reverse" if scan.direction else "")

    def _order(self, stem: str) -> list[int]:
        return [0] if stem == "weight_hr" else _GATE_ORDER[self._descriptor.kind]

    def _reordered(self, array: Floats, stem: str) -> Floats:
        """A copy, with the gates along the first axis in the other order."""
        order = self._order(stem)
        return array.reshape(len(order), -1)[order].reshape(array.shape)

    def _transposed(self, array: Floats, stem: str) -> Floats:
        """A C-contiguous transpose, with the gates along the last axis in the other order."""
        order, result = self._order(stem), np.empty(array.shape[::-1], np.float32)
        units = len(result) // len(order)
        sources, targets = (
            array.reshape(-1, len(order), units),
            result.reshape(len(order), units, -1),
        )
        for row in range(0, len(sources), _STRIP):
            strip = slice(row, row + _STRIP)
            for place, gate in enumerate(order):
                targets[place, :, strip] = sources[strip, gate].T
        return result
