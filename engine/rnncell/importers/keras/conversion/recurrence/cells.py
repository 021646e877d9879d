"""What a recurrent layer or cell computes at each step: its kind, activations and weights."""

from dataclasses import dataclass

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion.call import LayerCall
from rnncell.importers.keras.conversion.layers.activations import function_of
from rnncell.importers.source import Array
from rnncell.model.weights.gates import KERAS_GATES

KINDS = {"SimpleRNN": "rnn", "LSTM": "lstm", "GRU": "gru"}
CUDNN_KINDS = {"CuDNNLSTM": "lstm", "CuDNNGRU": "gru"}


@dataclass(frozen=True)
class KerasCell:
    """The gates are in Keras's order."""

    kind: str
    activation: str
    gate_activation: str | None
    reset_after: bool
    kernel: Array  # (inputs, gates * units)
    recurrent_kernel: Array  # (units, gates * units)
    biases: Array  # (2, gates * units): for the input, and for the state

    @property
    def units(self) -> int:
        return len(self.recurrent_kernel)

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "lstm" else 1

    @property
    def form(self) -> tuple[object, ...]:
        """Cells of one form differ in the values of their weights alone."""
        return self.kind, self.activation, self.gate_activation, self.reset_after, self.units


def read_cells(call: LayerCall, input_size: int | None) -> list[KerasCell]:
    """The cells of a layer, bottom first. Only an RNN of stacked cells has several."""
    if call.class_name == "RNN":
        call.choice("num_constants", 0, None)
        with call.conversion.opened(call.setting("cell"), call.weights.of_wrapped("cell")) as cell:
            return read_cells(cell, input_size)
    if call.class_name == "StackedRNNCells":
        cells: list[KerasCell] = []
        configs = call.setting("cells")
        for config, weights in zip(configs, call.weights.of_cells(configs), strict=True):
            with call.conversion.opened(config, weights) as cell:
                cells += read_cells(cell, cells[-1].units if cells else input_size)
        return cells
    if call.class_name in CUDNN_KINDS:
        return [_cudnn_cell(call, input_size)]
    if call.class_name.removesuffix("Cell") in KINDS:
        return [_plain_cell(call, input_size)]
    raise ModelFileError("it is a custom class or unsupported; SimpleRNN, LSTM and GRU work")


def _plain_cell(call: LayerCall, input_size: int | None) -> KerasCell:
    call.ignore("dropout", "recurrent_dropout", "unit_forget_bias")  # for training
    call.ignore("implementation", "use_cudnn", "enable_caching_device")  # for speed
    kind = KINDS[call.class_name.removesuffix("Cell")]
    kernel, recurrent_kernel = _kernels(call, kind, input_size)
    width = kernel.shape[1]
    reset_after = kind == "gru" and call.setting("reset_after", False)
    biases = np.zeros((2, width), np.float32)
    if call.setting("use_bias"):
        if reset_after:
            biases = call.weight(2, width)
        else:
            biases[0] = call.weight(width)
    activation = named_function(call, "activation")
    gate_activation = None if kind == "rnn" else named_function(call, "recurrent_activation")
    return KerasCell(
        kind, activation, gate_activation, reset_after, kernel, recurrent_kernel, biases
    )


def _cudnn_cell(call: LayerCall, input_size: int | None) -> KerasCell:
    """These store each gate's matrix in the order that cuDNN reads: that of its transpose."""
    call.ignore("unit_forget_bias")
    kind = CUDNN_KINDS[call.class_name]
    kernels = []
    for stored in _kernels(call, kind, input_size):
        gates = np.hsplit(stored, len(KERAS_GATES[kind]))
        kernels.append(np.hstack([gate.reshape(gate.shape[::-1]).T for gate in gates]))
    kernel, recurrent_kernel = kernels
    biases = call.weight(2 * kernel.shape[1]).reshape(2, -1)
    return KerasCell(kind, "tanh", "sigmoid", kind == "gru", kernel, recurrent_kernel, biases)


def _kernels(call: LayerCall, kind: str, input_size: int | None) -> tuple[Array, Array]:
    units = call.setting("units")
    width = len(KERAS_GATES[kind]) * units
    return call.weight(input_size, width), call.weight(units, width)


def named_function(call: LayerCall, setting: str) -> str:
    function = function_of(call, setting)
    if not isinstance(function, str):
        raise ModelFileError(f"its {setting} is a layer, and only a function is supported there")
    return function
