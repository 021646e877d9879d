"""Recurrent cells over a known number of steps, by the engine's equations.

All functions take the same shapes, in which `...` is any leading axes, such as the directions:

    x_sums    (steps, ..., batch, gates * units)   x @ W + bias, from `builder.matmul`
    weights   (..., units, gates * units)          known, or a tensor
    h, c      (..., batch, units)                  the state before the first step

They return the state after every step, (steps, ..., batch, units). To run a direction backwards,
flip its steps before and after. Directions that share one call run faster than apart.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rnncell.cpu.slots.building.tensor import Slots, SlotTensor, Value
from rnncell.model import equations

TensorFunction = Callable[[SlotTensor], SlotTensor]


def _sigmoid(x: SlotTensor) -> SlotTensor:
    return x.builder.apply("sigmoid", x)


def _tanh(x: SlotTensor) -> SlotTensor:
    return x.builder.apply("tanh", x)


class CellFunctions(NamedTuple):
    """A cell's activations, with any clip inside them. The defaults have faster kernels."""

    gate: TensorFunction = _sigmoid
    candidate: TensorFunction = _tanh
    squash: TensorFunction = _tanh  # of an LSTM's c


USUAL = CellFunctions()


def _gates(sums: SlotTensor, count: int) -> list[SlotTensor]:
    units = sums.shape[-1] // count
    return [sums[..., gate * units : (gate + 1) * units] for gate in range(count)]


def _stacked(steps: list[SlotTensor]) -> SlotTensor:
    return steps[0].builder.move(lambda *slots: np.stack(slots), *steps)


def _columns(weights: Value, columns: slice) -> Value:
    return (weights if isinstance(weights, SlotTensor) else np.asarray(weights))[..., columns]


def _after_two_zero_gates(bias: SlotTensor, units: int) -> Value:
    def widen(slots: Slots, zero: Slots) -> Slots:
        last = np.broadcast_to(slots, (*slots.shape[:-1], units))
        return np.concatenate([np.broadcast_to(zero, last.shape)] * 2 + [last], -1)

    widened = bias.builder.move(widen, bias, 0.0)
    known = bias.builder.known(widened)
    return widened if known is None else known


def rnn(
    x_sums: SlotTensor, weights: Value, h: Value, functions: CellFunctions = USUAL
) -> SlotTensor:
    builder = x_sums.builder
    steps = []
    for step in range(x_sums.shape[0]):
        h = equations.rnn(functions.candidate, x_sums[step] + builder.matmul(h, weights))
        steps.append(h)
    return _stacked(steps)


def lstm(
    x_sums: SlotTensor,
    weights: Value,
    h: Value,
    c: Value,
    peephole: tuple[Value, Value, Value] | None = None,
    functions: CellFunctions = USUAL,
) -> tuple[SlotTensor, SlotTensor]:
    """Every step's h and c. The gates are i, g, f, o, and the peepholes (..., 1, units) i, f, o."""
    builder = x_sums.builder
    c = builder.tensor(c)
    peeps = None
    if peephole is not None:
        i, f, o = map(builder.tensor, peephole)
        peeps = (i, f, o)
    h_steps, c_steps = [], []
    for step in range(x_sums.shape[0]):
        h_sums = builder.matmul(h, weights)
        if functions == USUAL and peeps is None:
            xi, xg, xf, xo = _gates(x_sums[step], 4)
            hi, hg, hf, ho = _gates(h_sums, 4)
            c = builder.apply_fused("lstm_c", xi, hi, xg, hg, xf, hf, c)
            h = builder.apply_fused("lstm_h", xo, ho, c)
        else:
            i, g, f, o = _gates(x_sums[step] + h_sums, 4)
            h, c, _ = equations.lstm(*functions, (i, g, f, o), c, peeps)
        h_steps.append(h)
        c_steps.append(c)
    return _stacked(h_steps), _stacked(c_steps)


def gru(
    x_sums: SlotTensor,
    weights: Value,
    h: Value,
    linear_before_reset: bool,
    reset_bias: Value = 0.0,
    functions: CellFunctions = USUAL,
) -> SlotTensor:
    """Every step's h. The gates are r, u, n.

    `reset_bias` (..., 1, units) is added to h @ R_n. All other biases belong in `x_sums`.
    """
    builder = x_sums.builder
    h = builder.tensor(h)
    units = x_sums.shape[-1] // 3
    gate_weights = _columns(weights, slice(2 * units))
    n_weights = _columns(weights, slice(2 * units, None))
    bias = _after_two_zero_gates(builder.tensor(reset_bias), units)
    steps = []
    for step in range(x_sums.shape[0]):
        xr, xu, xn = _gates(x_sums[step], 3)
        if linear_before_reset:
            hr, hu, hn = _gates(builder.matmul(h, weights, bias), 3)
            if functions == USUAL:
                h = builder.apply_fused("gru", xr, hr, xu, hu, xn, hn, h)
                steps.append(h)
                continue
            _, u, hn = equations.gru_gates(functions.gate, xr + hr, xu + hu, hn)
        else:
            hr, hu = _gates(builder.matmul(h, gate_weights), 2)
            _, u, reset = equations.gru_gates(functions.gate, xr + hr, xu + hu, h)
            hn = builder.matmul(reset, n_weights, reset_bias)
        h, _ = equations.gru_update(functions.candidate, xn + hn, u, h, None)
        steps.append(h)
    return _stacked(steps)
