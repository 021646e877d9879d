"""Runs cells over time: as ONNX's LSTM, GRU or RNN where that can, and otherwise as a Scan node."""

from typing import NamedTuple

import numpy as np

from rnncell.importers.keras.conversion.builder import BOOL, KerasTensor, concatenate
from rnncell.importers.keras.conversion.layers.activations import FUNCTIONS, LEAKY_RELU_SLOPE
from rnncell.importers.keras.conversion.recurrence.cells import KerasCell
from rnncell.importers.keras.conversion.recurrence.masking import RealSteps
from rnncell.importers.source import Array, Fields
from rnncell.model.weights.gates import KERAS_GATES, ONNX_GATES, reorder_gates


class _NodeActivation(NamedTuple):
    name: str
    alpha: tuple[float, ...] = ()
    beta: tuple[float, ...] = ()


# Softplus is left out, since ONNX Runtime's recurrent nodes overflow in it.
_NODE_ACTIVATIONS = {
    "tanh": _NodeActivation("Tanh"),
    "sigmoid": _NodeActivation("Sigmoid"),
    "relu": _NodeActivation("Relu"),
    "softsign": _NodeActivation("Softsign"),
    "linear": _NodeActivation("Affine", (1.0,), (0.0,)),
    "elu": _NodeActivation("Elu", (1.0,)),
    "leaky_relu": _NodeActivation("LeakyRelu", (LEAKY_RELU_SLOPE,)),
    "hard_sigmoid": _NodeActivation("HardSigmoid", (1 / 6,), (0.5,)),
    "hard_sigmoid_of_keras_2": _NodeActivation("HardSigmoid", (0.2,), (0.5,)),
}


class KerasScan(NamedTuple):
    """One recurrent layer in one direction."""

    cell: KerasCell
    is_reverse: bool
    states: list[KerasTensor]  # the initial ones, each (batch, units); none for zeros


class ScanResult(NamedTuple):
    y: KerasTensor  # (steps, batch, units), in the order of the input's steps
    states: list[KerasTensor]


def fit_one_node(forward: KerasScan, backward: KerasScan) -> bool:
    is_pair = backward.is_reverse and not forward.is_reverse
    return is_pair and forward.cell.form == backward.cell.form and _has_node(forward.cell)


def run_scans(scans: list[KerasScan], x: KerasTensor, real: RealSteps | None) -> list[ScanResult]:
    """One scan, or two that fit one node. With `real`, x has each row's real steps first."""
    if _has_node(scans[0].cell):
        return _recurrent_node(scans, x, real)
    return [_scan_node(scan, x, real) for scan in scans]


def _activations(cell: KerasCell) -> list[str]:
    """In the order of ONNX's attribute."""
    gates = [cell.gate_activation] if cell.gate_activation else []
    return gates + [cell.activation] * cell.state_count


def _has_node(cell: KerasCell) -> bool:
    return all(name in _NODE_ACTIVATIONS for name in _activations(cell))


def _attributes(scans: list[KerasScan]) -> Fields:
    cell = scans[0].cell
    attributes: Fields = {"hidden_size": cell.units}
    if scans[-1].is_reverse:
        attributes["direction"] = "bidirectional" if len(scans) == 2 else "reverse"
    if cell.kind == "gru":
        attributes["linear_before_reset"] = int(cell.reset_after)
    if cell.activation != "tanh" or cell.gate_activation not in ("sigmoid", None):
        functions = [_NODE_ACTIVATIONS[name] for name in _activations(cell)] * len(scans)
        attributes["activations"] = [each.name for each in functions]
        for parameter in ("alpha", "beta"):
            values = [value for each in functions for value in getattr(each, parameter)]
            if values:
                attributes[f"activation_{parameter}"] = values
    return attributes


def _recurrent_node(
    scans: list[KerasScan], x: KerasTensor, real: RealSteps | None
) -> list[ScanResult]:
    cells = [scan.cell for scan in scans]
    kind = cells[0].kind

    def in_onnx_order(array: Array) -> Array:
        return reorder_gates(array, KERAS_GATES[kind], ONNX_GATES[kind])

    w = np.stack([in_onnx_order(cell.kernel).T for cell in cells])
    r = np.stack([in_onnx_order(cell.recurrent_kernel).T for cell in cells])
    b = np.stack([in_onnx_order(cell.biases).ravel() for cell in cells])
    initial_states = [
        concatenate([state.unsqueeze(0) for state in of_directions], 0)
        for of_directions in zip(*(scan.states for scan in scans), strict=True)
    ]
    lengths = real.lengths if real else None
    y, *states = x.builder.node_with_outputs(
        1 + cells[0].state_count,
        kind.upper(),
        *(x, w, r, b, lengths, *initial_states),
        **_attributes(scans),
    )
    if real and initial_states:  # ONNX leaves open what becomes of an empty row's state
        states = [
            real.has_any.where(final, initial)
            for final, initial in zip(states, initial_states, strict=True)
        ]

    def of_direction(tensor: KerasTensor, axis: int, index: int) -> KerasTensor:
        return tensor.squeeze(axis) if len(scans) == 1 else tensor.apply("Gather", index, axis=axis)

    return [
        ScanResult(of_direction(y, 1, index), [of_direction(each, 0, index) for each in states])
        for index in range(len(scans))
    ]


def _scan_node(scan: KerasScan, x: KerasTensor, real: RealSteps | None) -> ScanResult:
    cell = scan.cell
    projected = x @ cell.kernel + cell.biases[0]
    scanned = [projected, real.is_packed_step] if real else [projected]
    initial_states = scan.states or [_zero_state(x, cell.units)] * cell.state_count

    body = x.builder.subgraph()
    scope = body.scope
    states = [body.input(f"{scope}/state", (None, cell.units)) for _ in initial_states]
    step_inputs = [body.input(f"{scope}/step", (None, cell.kernel.shape[1]))]
    new_states = _step(cell, step_inputs[0], states)
    if real:
        is_real = body.input(f"{scope}/is_real", (None, 1), BOOL)
        step_inputs.append(is_real)
        new_states = [is_real.where(new, old) for new, old in zip(new_states, states, strict=True)]
    outputs = [body.output(f"{scope}/result", each) for each in (*new_states, new_states[0])]

    direction = int(scan.is_reverse)
    *final_states, y = x.builder.node_with_outputs(
        len(outputs),
        "Scan",
        *(*initial_states, *scanned),
        body=body.graph("step", states + step_inputs, outputs),
        num_scan_inputs=len(scanned),
        scan_input_directions=[direction] * len(scanned),
        scan_output_directions=[direction],
    )
    steps, batch, _ = x.shape
    final_states = [state.shaped((batch, cell.units)) for state in final_states]
    return ScanResult(y.shaped((steps, batch, cell.units)), final_states)


def _zero_state(x: KerasTensor, units: int) -> KerasTensor:
    sizes = concatenate([x.sizes(1, 2), x.builder.constant([units])], 0)
    return x.builder.node("Expand", 0.0, sizes).shaped((x.shape[1], units))


def _step(cell: KerasCell, projected: KerasTensor, states: list[KerasTensor]) -> list[KerasTensor]:
    """The new states. `projected` is the input's share of all gates, with its bias."""
    activation = FUNCTIONS[cell.activation]
    gate = FUNCTIONS[cell.gate_activation or "linear"]
    h = states[0]
    if cell.kind == "rnn":
        return [activation(projected + h @ cell.recurrent_kernel)]
    if cell.kind == "lstm":
        i, f, g, o = _split(projected + h @ cell.recurrent_kernel, 4)
        c = gate(f) * states[1] + gate(i) * activation(g)
        return [gate(o) * activation(c), c]

    x_update, x_reset, x_candidate = _split(projected, 3)
    h_update, h_reset, h_candidate = _split(h @ cell.recurrent_kernel + cell.biases[1], 3)
    update = gate(x_update + h_update)
    reset = gate(x_reset + h_reset)
    if cell.reset_after:
        candidate = activation(x_candidate + reset * h_candidate)
    else:
        candidate = activation(x_candidate + (reset * h) @ np.hsplit(cell.recurrent_kernel, 3)[2])
    return [candidate + update * (h - candidate)]


def _split(gates: KerasTensor, count: int) -> list[KerasTensor]:
    return gates.builder.node_with_outputs(count, "Split", gates, axis=1, num_outputs=count)
