"""A step as one or two phases: a product with the last phase's values, then a unit's equations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from rnncell.cuda.instructions import exp2, reciprocal
from rnncell.cuda.language import Float, Pointer, inlined
from rnncell.model import equations
from rnncell.model.descriptor import GATES, Descriptor

for _equation in (equations.rnn, equations.lstm, equations.gru_gates, equations.gru_update):
    inlined(_equation)

Activation = tuple[str, float, float]  # its name, alpha and beta

ZERO, ONE = np.float32(0), np.float32(1)
_MINUS_LOG2_E = np.float32(-math.log2(math.e))


class Product(NamedTuple):
    """The shape of a phase's matrix."""

    units: int
    gates: int
    depth: int

    @property
    def stride(self) -> int:
        """From one column to the next: whole 16-byte loads."""
        return -(-self.depth // 4) * 4


class Form(NamedTuple):
    """The part of a descriptor that is compiled into the kernels."""

    kind: str
    hidden_size: int
    projection_size: int | None
    directions: int
    reverse: bool
    activation: Activation
    gate_activation: Activation
    clip: float | None
    peephole: bool
    linear_before_reset: bool
    attention: bool

    @classmethod
    def of(cls, descriptor: Descriptor) -> Self:
        derived: dict[str, Any] = {
            "reverse": descriptor.direction == "reverse",
            "activation": descriptor.candidate_function,
            "gate_activation": descriptor.gate_function,
        }
        same = {name: getattr(descriptor, name) for name in cls._fields if name not in derived}
        return cls(**same, **derived)

    @property
    def state_size(self) -> int:
        return self.projection_size or self.hidden_size

    @property
    def gates(self) -> int:
        return len(GATES[self.kind])

    @property
    def constants(self) -> int:
        """How many a unit has: its biases, then its peepholes or its b_x."""
        return self.gates + 3 * self.peephole + (self.kind == "gru" and self.linear_before_reset)

    @property
    def products(self) -> tuple[Product, ...]:
        size = self.hidden_size
        if self.projection_size:
            return Product(size, 4, self.projection_size), Product(self.projection_size, 1, size)
        if not self.linear_before_reset:
            return Product(size, 2, size), Product(size, 1, size)
        return (Product(size, self.gates, size),)


# A phase takes a unit's (z, sums, constants, h, carry, attention), where z is the input's product
# and `sums` the phase's own. It gives the value for the next product, which after the last phase
# is the new h, and the new carry: an LSTM's c, or the u that a GRU keeps between two phases.
Phase = Callable[[Pointer, Pointer, Pointer, Float, Float, Float], tuple[Float, Float]]


def phases(form: Form) -> tuple[Phase, ...]:
    squash = _activation(*form.activation)
    candidate = _clipped(squash, form.clip)
    gate = _clipped(_activation(*form.gate_activation), form.clip)
    peepholes = inlined((lambda b: (b[4], b[5], b[6])) if form.peephole else (lambda b: None))
    attended = inlined((lambda a: a) if form.attention else (lambda a: None))

    def rnn(z: Pointer, sums: Pointer, b: Pointer, h: Float, carry: Float, a: Float) -> Any:
        return equations.rnn(candidate, z[0] + b[0] + sums[0]), carry

    def lstm(z: Pointer, sums: Pointer, b: Pointer, h: Float, c: Float, a: Float) -> Any:
        i, g = z[0] + b[0] + sums[0], z[1] + b[1] + sums[1]
        f, o = z[2] + b[2] + sums[2], z[3] + b[3] + sums[3]
        h, c, _ = equations.lstm(gate, candidate, squash, (i, g, f, o), c, peepholes(b))
        return h, c

    def project(z: Pointer, sums: Pointer, b: Pointer, h: Float, c: Float, a: Float) -> Any:
        return sums[0], c

    def gru(z: Pointer, sums: Pointer, b: Pointer, h: Float, carry: Float, a: Float) -> Any:
        r, u = z[0] + b[0] + sums[0], z[1] + b[1] + sums[1]
        _, u, reset = equations.gru_gates(gate, r, u, sums[2] + b[3])
        return equations.gru_update(candidate, z[2] + b[2] + reset, u, h, attended(a))[0], carry

    def reset(z: Pointer, sums: Pointer, b: Pointer, h: Float, u: Float, a: Float) -> Any:
        _, u, reset_h = equations.gru_gates(gate, z[0] + b[0] + sums[0], z[1] + b[1] + sums[1], h)
        return reset_h, u

    def update(z: Pointer, sums: Pointer, b: Pointer, h: Float, u: Float, a: Float) -> Any:
        return equations.gru_update(candidate, z[2] + b[2] + sums[0], u, h, attended(a))[0], u

    chosen: dict[str, list[Phase]] = {
        "rnn": [rnn],
        "lstm": [lstm, project] if form.projection_size else [lstm],
        "gru": [gru] if form.linear_before_reset else [reset, update],
    }
    return tuple(map(inlined, chosen[form.kind]))


@inlined
def _between(x: Float, low: Float, high: Float) -> Float:
    """Unlike min and max, this passes NaN on."""
    return low if x < low else high if x > high else x


def _activation(name: str, slope: float, offset: float) -> Callable[[Float], Float]:
    alpha, beta = np.float32(slope), np.float32(offset)
    functions: dict[str, Callable[[Float], Float]] = {
        "tanh": lambda x: Float(math.tanh(x)),
        "sigmoid": lambda x: reciprocal(ONE + exp2(x * _MINUS_LOG2_E)),
        "relu": lambda x: ZERO if x < ZERO else x,
        "leaky_relu": lambda x: x * alpha if x < ZERO else x,
        "hard_sigmoid": lambda x: _between(x * alpha + beta, ZERO, ONE),
    }
    return inlined(functions[name])


def _clipped(function: Callable[[Float], Float], clip: float | None) -> Callable[[Float], Float]:
    if clip is None:
        return function
    bound = np.float32(clip)
    return inlined(lambda x: function(_between(x, -bound, bound)))
