"""The converters of recurrent layers, and of Bidirectional."""

from dataclasses import dataclass, replace
from typing import Any

from rnncell.errors import ModelFileError
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor, concatenate
from rnncell.importers.keras.conversion.call import Converter, LayerCall, Result, tensors_in
from rnncell.importers.keras.conversion.recurrence.cells import (
    CUDNN_KINDS,
    KINDS,
    KerasCell,
    read_cells,
)
from rnncell.importers.keras.conversion.recurrence.masking import RealSteps
from rnncell.importers.keras.conversion.recurrence.nodes import (
    KerasScan,
    ScanResult,
    fit_one_node,
    run_scans,
)


@dataclass(frozen=True)
class _RecurrentLayer:
    cells: list[KerasCell]
    go_backwards: bool
    return_sequences: bool
    return_state: bool
    zero_output_for_mask: bool
    takes_mask: bool

    @property
    def state_count(self) -> int:
        return sum(cell.state_count for cell in self.cells)

    def scans(self, states: list[KerasTensor]) -> list[KerasScan]:
        """`states` are those of all its cells, bottom first, or none."""
        if states and len(states) != self.state_count:
            raise ModelFileError(f"it has {self.state_count} states, and is given {len(states)}")
        scans = []
        for cell in self.cells:
            scans.append(KerasScan(cell, self.go_backwards, states[: cell.state_count]))
            states = states[cell.state_count :]
        return scans

    def output(self, top: ScanResult, real: RealSteps | None, flipped: bool) -> KerasTensor:
        """Batch-first. Keras gives steps in the order that it took them, unless `flipped`."""
        how = (self.go_backwards, self.zero_output_for_mask)
        if not self.return_sequences:
            return real.last_output(top.states[0], *how) if real else top.states[0]
        y = real.unpacked(top.y, *how) if real else top.y
        if self.go_backwards != flipped:
            y = y.flip(0)
        return y.transpose(1, 0, 2)


def _read_layer(call: LayerCall, x: KerasTensor) -> _RecurrentLayer:
    call.ignore("unroll", "stateful")  # a stateful layer's first call starts from zero too
    call.choice("time_major", False)
    chain = call.conversion.chain
    if chain and chain.input_weights is None:
        chain.input_weights = set(call.conversion.used_weights)
    return _RecurrentLayer(
        read_cells(call, x.size(-1)),
        call.setting("go_backwards"),
        call.setting("return_sequences"),
        call.setting("return_state", False),
        call.setting("zero_output_for_mask", False),
        takes_mask=call.class_name not in CUDNN_KINDS,
    )


def _sequence_and_states(inputs: Any, initial_state: Any) -> tuple[KerasTensor, list[KerasTensor]]:
    """Keras 2 lists the states after the sequence, and Keras 3 names them."""
    x, *states = tensors_in(inputs)
    if x.rank != 3:
        raise ModelFileError(f"its input must be (batch, steps, features), got {x.shape}")
    if initial_state is not None:
        for of_cell in initial_state if isinstance(initial_state, list) else [initial_state]:
            states += tensors_in(of_cell)
    return x, [state.cast(FLOAT) for state in states]


def _real_steps(
    call: LayerCall,
    layer: _RecurrentLayer,
    x: KerasTensor,
    states: list[KerasTensor],
    given: KerasTensor | None,
) -> RealSteps | None:
    mask = call.mask_of(x, given)
    if mask and states and not given and call.is_since(versions.KERAS_3):
        mask = None  # Keras 3 hands the input's mask only to a layer that gets no other tensor
    if mask and not layer.takes_mask:
        raise ModelFileError("it is given a mask, which CuDNN layers do not support")
    mask = call.steps_to_skip(mask)
    return RealSteps(mask) if mask else None


def _time_major(x: KerasTensor, real: RealSteps | None) -> KerasTensor:
    x = x.cast(FLOAT).transpose(1, 0, 2)
    return real.packed(x) if real else x


def _run_stack(scans: list[KerasScan], x: KerasTensor, real: RealSteps | None) -> list[ScanResult]:
    results: list[ScanResult] = []
    for scan in scans:
        results += run_scans([scan], results[-1].y if results else x, real)
    return results


def _result(
    call: LayerCall,
    layer: _RecurrentLayer,
    outputs: list[KerasTensor],
    results: list[ScanResult],
    mask: KerasTensor | None,
) -> Result:
    if mask and layer.return_sequences and not call.is_since(versions.RECURRENT_LAYERS_DROP_MASKS):
        outputs = [y.masked(mask) for y in outputs]
    if call.conversion.chain:
        call.conversion.chain.top_output = outputs[0]
    if layer.return_state:
        outputs += [replace(state, is_state=True) for each in results for state in each.states]
    return outputs if len(outputs) > 1 else outputs[0]


def _recurrent(
    call: LayerCall, sequences: Any, initial_state: Any = None, mask: KerasTensor | None = None
) -> Result:
    x, states = _sequence_and_states(sequences, initial_state)
    layer = _read_layer(call, x)
    real = _real_steps(call, layer, x, states, mask)
    results = _run_stack(layer.scans(states), _time_major(x, real), real)
    y = layer.output(results[-1], real, flipped=False)
    return _result(call, layer, [y], results, call.mask_of(x, mask))


def _directions(call: LayerCall, x: KerasTensor) -> list[_RecurrentLayer]:
    forward = call.setting("layer")
    backward = call.setting("backward_layer", None)
    if backward is None:
        opposite = {"go_backwards": not forward["config"].get("go_backwards")}
        backward = forward | {"config": forward["config"] | opposite}
    layers = []
    for config, weights in zip((forward, backward), call.weights.of_directions(), strict=True):
        with call.conversion.opened(config, weights) as inner:
            layer = _read_layer(inner, x)
        layers.append(replace(layer, zero_output_for_mask=layer.return_sequences))
    return layers


def _bidirectional(
    call: LayerCall, sequences: Any, initial_state: Any = None, mask: KerasTensor | None = None
) -> Result:
    call.choice("num_constants", 0, None)
    x, states = _sequence_and_states(sequences, initial_state)
    forward, backward = _directions(call, x)
    real = _real_steps(call, forward, x, states, mask)
    steps = _time_major(x, real)
    half = len(states) // 2
    forward_scans = forward.scans(states[:half])
    backward_scans = backward.scans(states[half:])
    scans = forward_scans + backward_scans
    if len(scans) == 2 and fit_one_node(*scans):
        results = run_scans(scans, steps, real)
    else:
        results = _run_stack(forward_scans, steps, real) + _run_stack(backward_scans, steps, real)
    y_forward = forward.output(results[len(forward_scans) - 1], real, flipped=False)
    y_backward = backward.output(results[-1], real, flipped=True)
    outputs = _merged(call, y_forward, y_backward)
    return _result(call, forward, outputs, results, call.mask_of(x, mask))


def _merged(call: LayerCall, forward: KerasTensor, backward: KerasTensor) -> list[KerasTensor]:
    match call.choice("merge_mode", "concat", "sum", "ave", "mul", None):
        case "concat":
            return [concatenate([forward, backward], -1)]
        case "sum":
            return [forward + backward]
        case "ave":
            return [(forward + backward) * 0.5]
        case "mul":
            return [forward * backward]
    return [forward, backward]


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys((*KINDS, *CUDNN_KINDS, "RNN"), _recurrent),
    "Bidirectional": _bidirectional,
}
