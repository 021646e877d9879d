"""ConvLSTM: an LSTM whose products are convolutions. ONNX has no such node, so it is a Scan."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor, concatenate
from rnncell.importers.keras.conversion.call import Converter, LayerCall, Result, tensors_in
from rnncell.importers.keras.conversion.layers.activations import FUNCTIONS
from rnncell.importers.keras.conversion.layers.convolution import (
    channel_axis,
    channels_first,
    padded_window,
)
from rnncell.importers.keras.conversion.recurrence.cells import named_function
from rnncell.importers.source import Fields

_ALONG_LAST_AXIS = ("softmax", "log_softmax")


def _activation(call: LayerCall, setting: str) -> Callable[[KerasTensor], KerasTensor]:
    """For a tensor with its channels first, wherever Keras has them."""
    name = named_function(call, setting)
    function = FUNCTIONS[name]
    if name not in _ALONG_LAST_AXIS:
        return function
    channels = channel_axis(call)
    return lambda x: function(x.move_axis(1, channels)).move_axis(channels, 1)


class _ConvolutionalCell:
    """Its tensors are (batch, channels, ...), and its gates i, f, g, o."""

    def __init__(self, call: LayerCall, frame: KerasTensor) -> None:
        call.ignore("dropout", "recurrent_dropout", "unit_forget_bias")  # for training
        self.filters = call.setting("filters")
        self._window = padded_window(call, frame, "kernel_size")
        sizes = self._window["kernel_shape"]
        width = 4 * self.filters
        self._kernel = channels_first(call.weight(*sizes, frame.size(1), width))
        self._recurrent_kernel = channels_first(call.weight(*sizes, self.filters, width))
        self._bias = call.weight(width) if call.setting("use_bias") else None
        self._activation = _activation(call, "activation")
        self._gate = _activation(call, "recurrent_activation")

    def zero_state(self, frame: KerasTensor, batch: KerasTensor) -> KerasTensor:
        """The input's convolution decides its sizes. Only open ones need the frame's values."""
        builder = frame.builder
        grid = frame.apply("Conv", np.zeros_like(self._kernel[:1]), **self._window)
        known = [size for size in grid.shape[2:] if isinstance(size, int)]
        grid_sizes = builder.constant(known) if len(known) == grid.rank - 2 else grid.sizes(2)
        sizes = concatenate([batch, builder.constant([self.filters]), grid_sizes], 0)
        shape = (grid.shape[0], self.filters, *grid.shape[2:])
        return builder.node("Expand", 0.0, sizes).shaped(shape)

    def step(self, frame: KerasTensor, h: KerasTensor, c: KerasTensor) -> list[KerasTensor]:
        # The state keeps its sizes, whatever the input's strides, dilations and padding are.
        sizes = self._window["kernel_shape"]
        same: Fields = {"pads": [(n - 1) // 2 for n in sizes] + [n // 2 for n in sizes]}
        sums = frame.apply("Conv", self._kernel, self._bias, **self._window)
        sums += h.apply("Conv", self._recurrent_kernel, **same)
        i, f, g, o = sums.builder.node_with_outputs(4, "Split", sums, axis=1, num_outputs=4)
        c = self._gate(f) * c + self._gate(i) * self._activation(g)
        return [self._gate(o) * self._activation(c), c]


def _convolutional_lstm(call: LayerCall, sequences: Any, initial_state: Any = None) -> Result:
    call.ignore("unroll", "stateful", "zero_output_for_mask")
    call.choice("time_major", False)
    x, *states = tensors_in(sequences)
    states += [] if initial_state is None else tensors_in(initial_state)
    if x.mask:
        raise ModelFileError("it is given a mask, which only SimpleRNN, LSTM and GRU may be")
    if len(states) not in (0, 2):
        raise ModelFileError(f"it has 2 states, and is given {len(states)}")
    channels = channel_axis(call)  # of a frame or a state
    channels_of_steps = -1 if channels == -1 else 2
    x = x.cast(FLOAT).move_axis(channels_of_steps, 2).move_axis(1, 0)
    first_frame = x.apply("Gather", 0)
    cell = _ConvolutionalCell(call, first_frame)
    states = [state.cast(FLOAT).move_axis(channels, 1) for state in states]
    states = states or [cell.zero_state(first_frame, batch=x.sizes(1, 2))] * 2

    body = x.builder.subgraph()
    h, c = (body.input(f"{body.scope}/state", (None, *state.shape[1:])) for state in states)
    frame = body.input(f"{body.scope}/step", (None, *first_frame.shape[1:]))
    new_h, new_c = cell.step(frame, h, c)
    results = [body.output(f"{body.scope}/result", each) for each in (new_h, new_c, new_h)]
    *final_states, y = x.builder.node_with_outputs(
        len(results),
        "Scan",
        *(*states, x),
        body=body.graph("step", [h, c, frame], results),
        num_scan_inputs=1,
        scan_input_directions=[int(call.setting("go_backwards"))],
    )

    shape = states[0].shape
    y = y.shaped((x.shape[0], *shape)).move_axis(0, 1).move_axis(2, channels_of_steps)
    final_states = [state.shaped(shape).move_axis(1, channels) for state in final_states]
    output = y if call.setting("return_sequences") else final_states[0]
    return [output, *final_states] if call.setting("return_state", False) else output


CONVERTERS: dict[str, Converter] = {f"ConvLSTM{rank}D": _convolutional_lstm for rank in (1, 2, 3)}
