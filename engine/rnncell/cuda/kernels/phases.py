"""The equations that follow each of a step's products, for one unit of one row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rnncell.cuda.emit.instructions import exp2, reciprocal
from rnncell.cuda.emit.language import Float, Pointer, inlined
from rnncell.cuda.spec import CellSpec
from rnncell.model import equations
from rnncell.model.descriptor import ActivationFunction

for _equation in (equations.rnn, equations.lstm, equations.gru_gates, equations.gru_update):
    inlined(_equation)

ZERO = np.float32(0)
_ONE = np.float32(1)
_MINUS_LOG2_E = np.float32(-math.log2(math.e))

# A phase takes these values of its unit:
#   z      the product with the input, for each gate
#   sums   the phase's own product
#   b      the constants: the biases, and then the peepholes or b_x
#   h      the state before the step
#   carry  an LSTM's c, or the u that a GRU keeps between two phases
#   a      the attention
# It returns the operand of the next product, which after the last phase is the new h, and the new
# carry.
Phase = Callable[[Pointer, Pointer, Pointer, Float, Float, Float], tuple[Float, Float]]


def phase_functions(spec: CellSpec) -> tuple[Phase, ...]:
    squash = _activation(spec.candidate_function)
    candidate = _clipped(squash, spec.clip)
    gate = _clipped(_activation(spec.gate_function), spec.clip)
    peepholes = inlined((lambda b: (b[4], b[5], b[6])) if spec.peephole else (lambda b: None))
    attended = inlined((lambda a: a) if spec.attention else (lambda a: None))

    def rnn(z: Pointer, sums: Pointer, b: Pointer, h: Float, carry: Float, a: Float) -> Any:
        return equations.rnn(candidate, z[0] + b[0] + sums[0]), carry

    def lstm(z: Pointer, sums: Pointer, b: Pointer, h: Float, c: Float, a: Float) -> Any:
        i = z[0] + b[0] + sums[0]
        g = z[1] + b[1] + sums[1]
        f = z[2] + b[2] + sums[2]
        o = z[3] + b[3] + sums[3]
        h, c, _ = equations.lstm(gate, candidate, squash, (i, g, f, o), c, peepholes(b))
        return h, c

    def projection(z: Pointer, sums: Pointer, b: Pointer, h: Float, c: Float, a: Float) -> Any:
        return sums[0], c

    def linear_gru(z: Pointer, sums: Pointer, b: Pointer, h: Float, carry: Float, a: Float) -> Any:
        r = z[0] + b[0] + sums[0]
        u = z[1] + b[1] + sums[1]
        _, u, reset = equations.gru_gates(gate, r, u, sums[2] + b[3])
        h, _ = equations.gru_update(candidate, z[2] + b[2] + reset, u, h, attended(a))
        return h, carry

    def gru_reset(z: Pointer, sums: Pointer, b: Pointer, h: Float, carry: Float, a: Float) -> Any:
        r = z[0] + b[0] + sums[0]
        u = z[1] + b[1] + sums[1]
        _, u, reset_h = equations.gru_gates(gate, r, u, h)
        return reset_h, u

    def gru_update(z: Pointer, sums: Pointer, b: Pointer, h: Float, u: Float, a: Float) -> Any:
        h, _ = equations.gru_update(candidate, z[2] + b[2] + sums[0], u, h, attended(a))
        return h, u

    by_product: dict[str, Phase] = {
        "rnn": rnn,
        "lstm": lstm,
        "projection": projection,
        "linear_gru": linear_gru,
        "gru_reset": gru_reset,
        "gru_update": gru_update,
    }
    return tuple(inlined(by_product[phase.name]) for phase in spec.phases)


@inlined
def _between(x: Float, low: Float, high: Float) -> Float:
    """Unlike min and max, this passes NaN on."""
    return low if x < low else high if x > high else x


def _activation(function: ActivationFunction) -> Callable[[Float], Float]:
    alpha = np.float32(function.alpha)
    beta = np.float32(function.beta)
    functions: dict[str, Callable[[Float], Float]] = {
        "tanh": lambda x: Float(math.tanh(x)),
        "sigmoid": lambda x: reciprocal(_ONE + exp2(x * _MINUS_LOG2_E)),
        "relu": lambda x: ZERO if x < ZERO else x,
        "leaky_relu": lambda x: x * alpha if x < ZERO else x,
        "hard_sigmoid": lambda x: _between(x * alpha + beta, ZERO, _ONE),
    }
    return inlined(functions[function.name])


def _clipped(function: Callable[[Float], Float], clip: float | None) -> Callable[[Float], Float]:
    if clip is None:
        return function
    bound = np.float32(clip)
    return inlined(lambda x: function(_between(x, -bound, bound)))
