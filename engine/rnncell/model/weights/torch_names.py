"""PyTorch's names for a cell's weights, and the conversions to and from the native ones."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from rnncell.errors import TensorError
from rnncell.model.descriptor import GATES, Descriptor, Scan
from rnncell.model.layers import Shapes
from rnncell.model.number_types import Floats
from rnncell.model.tensors import TORCH_NAME, weight_shapes
from rnncell.model.weights.gates import TORCH_GATES, gate_places, merge_biases

_NATIVE = {"weight_ih": "w", "weight_hh": "r", "bias_ih": "b", "bias_hh": "b", "weight_hr": "wp"}
_STRIP = 32  # rows transposed at a time: few enough that the lines being read stay in cache

Transpose = Callable[[Floats, Floats], None]  # from a matrix, into another


def transpose_in_strips(source: Floats, target: Floats) -> None:
    for row in range(0, len(source), _STRIP):
        strip = slice(row, row + _STRIP)
        target[:, strip] = source[strip].T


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
        value = getattr(descriptor, field)
        if value not in values:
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
        biases = merge_biases(
            self._reordered(arrays[self._name("bias_ih", scan)], "bias_ih"),
            self._reordered(arrays[self._name("bias_hh", scan)], "bias_hh"),
            linear_before_reset=self._descriptor.kind == "gru",
        )
        return biases[stem]

    def from_weights(self, plain: Mapping[str, Floats]) -> dict[str, Floats]:
        """New arrays that compute the same. `bias_ih` takes all that the two biases share."""
        arrays = self.from_gradients(plain)
        size = self._descriptor.hidden_size
        for name, (stem, _) in self._tensors.items():
            if stem == "bias_hh":
                shared_gates = 2 if self._descriptor.kind == "gru" else len(self._descriptor.gates)
                arrays[name][: shared_gates * size] = 0
            elif stem == "bias_ih" and self._descriptor.forget_bias:
                forget_gate = TORCH_GATES["lstm"].index("f")
                arrays[name].reshape(-1, size)[forget_gate] += self._descriptor.forget_bias
        return arrays

    def from_gradients(
        self, plain: Mapping[str, Floats], transpose: Transpose = transpose_in_strips
    ) -> dict[str, Floats]:
        """New arrays. Both biases get the gradient of their sum."""
        arrays = {}
        for name, (stem, scan) in self._tensors.items():
            arrays[name] = self._transposed(plain[_NATIVE[stem] + scan.suffix], stem, transpose)
            if stem == "bias_hh" and self._descriptor.kind == "gru":
                arrays[name][2 * self._descriptor.hidden_size :] = plain["b_x" + scan.suffix]
        return arrays

    def _name(self, stem: str, scan: Scan) -> str:
        if not self._numbered:
            return stem
        return f"{stem}_l{scan.layer}" + ("_reverse" if scan.direction else "")

    def _gate_orders(self, stem: str) -> tuple[Sequence[str], Sequence[str]]:
        """PyTorch's and the native one. The projection is a single block, like an RNN's matrix."""
        kind = "rnn" if stem == "weight_hr" else self._descriptor.kind
        return TORCH_GATES[kind], GATES[kind]

    def _reordered(self, array: Floats, stem: str) -> Floats:
        """PyTorch's tensor, with the gates along its first axis in the native order."""
        return _in_order(array, *self._gate_orders(stem))

    def _transposed(self, array: Floats, stem: str, transpose: Transpose) -> Floats:
        """A C-contiguous transpose of a native tensor, with the gates in PyTorch's order."""
        torch_order, native_order = self._gate_orders(stem)
        if array.ndim == 1:
            return _in_order(array, native_order, torch_order).copy()
        order = gate_places(native_order, torch_order)
        result = np.empty(array.shape[::-1], np.float32)
        sources = array.reshape(len(array), len(order), -1)
        targets = result.reshape(len(order), -1, len(array))
        for place, gate in enumerate(order):
            transpose(sources[:, gate], targets[place])
        return result


def _in_order(array: Floats, order: Sequence[str], wanted: Sequence[str]) -> Floats:
    """With the gates along the first axis in another order. If it is the same, this is no copy."""
    if tuple(order) == tuple(wanted):
        return array
    by_gate = array.reshape(len(order), -1)
    return by_gate.take(gate_places(order, wanted), axis=0).reshape(array.shape)
