"""LSTM, GRU and RNN, unrolled over their steps. Where ONNX is silent, they do as ONNX Runtime does.

Shapes here: x is (steps, batch, inputs), a state (directions, batch, units), and the states of all
steps (steps, directions, batch, units). Each direction has its steps in the order that it runs.
"""

import functools
import inspect
from collections.abc import Callable, Sequence

import numpy as np

from rnncell.cpu.slots.building import recurrence
from rnncell.cpu.slots.building.recurrence import CellFunctions
from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.operators.computing.activations import BY_RECURRENT_NAME
from rnncell.graphs.tracing.operators.data.indexing import reverse_sequence
from rnncell.graphs.tracing.operators.data.shapes import cut
from rnncell.graphs.tracing.operators.registry import one_of, operator
from rnncell.graphs.tracing.values.algebra import choose, matmul
from rnncell.graphs.tracing.values.arithmetic import maximum, minimum, require_lengths, where
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import (
    GraphTensor,
    concatenate,
    constant,
    pad,
    positions,
    stack,
)

Activation = Callable[[GraphTensor], GraphTensor]
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# ONNX Runtime takes these for 0 when they are left out, which ONNX does not say.
_WITHOUT_DEFAULTS = ("affine", "scaledtanh", "thresholdedrelu")


class _Sequences:
    """The layout, directions and lengths of one node."""

    def __init__(
        self,
        x: GraphTensor,
        r: GraphTensor,
        lengths: GraphTensor | None,
        direction: str,
        hidden_size: int | None,
        layout: int,
    ) -> None:
        one_of("direction", direction, *_IS_REVERSED)
        one_of("layout", layout, 0, 1)
        self.is_reversed = _IS_REVERSED[direction]
        self.is_batch_first = bool(layout)
        self.x = x.transpose(1, 0, 2) if layout else x
        self.steps, self.batch, _ = self.x.shape
        self.directions, _, self.units = r.shape
        self.lengths = lengths
        if self.directions != len(self.is_reversed) or hidden_size not in (None, self.units):
            raise NotTraceable(f"R's shape, {r.shape}, does not fit its direction and hidden_size")
        if not self.steps * self.batch * self.units:
            raise NotTraceable("its input or its state is empty")
        if lengths is not None:
            require_lengths(lengths, self.steps)

    def biases(self, b: GraphTensor | None, gates: int) -> tuple[GraphTensor, GraphTensor]:
        """Those of the input's product and of the state's, each (directions, 1, gates * units)."""
        shape = (self.directions, 2, 1, gates * self.units)
        both = constant(0, np.float32).broadcast_to(shape) if b is None else b.reshape(*shape)
        return both[:, 0], both[:, 1]

    def input_sums(self, weights: GraphTensor, bias: GraphTensor) -> SlotTensor:
        ordered = [self._reversed(self.x) if is_back else self.x for is_back in self.is_reversed]
        return current().builder.tensor(matmul(stack(ordered, 1), weights, bias).data)

    def initial(self, state: GraphTensor | None) -> SlotTensor:
        shape = (self.directions, self.batch, self.units)
        if state is None:
            state = constant(0, np.float32).broadcast_to(shape)
        elif self.is_batch_first:
            state = state.transpose(1, 0, 2)
        if state.shape != shape:
            raise NotTraceable(f"its initial state has the shape {state.shape}, not {shape}")
        return current().builder.tensor(state.data)

    def output(self, states: SlotTensor) -> GraphTensor:
        y = GraphTensor(states, self.x.dtype)
        if self.lengths is not None:
            is_real = positions(self.steps)[:, None] < self.lengths
            y = where(is_real[:, None, :, None], y, 0)
        sides = [y[:, side] for side in range(self.directions)]
        pairs = zip(sides, self.is_reversed, strict=True)
        y = stack([self._reversed(side) if is_back else side for side, is_back in pairs], 1)
        return y.transpose(2, 0, 1, 3) if self.is_batch_first else y

    def final(self, states: SlotTensor) -> GraphTensor:
        """The state after the last real step. ONNX Runtime gives zeros for a length of 0."""
        steps = GraphTensor(states, self.x.dtype)
        if self.lengths is None:
            state = steps[-1]
        else:
            state = choose(pad(steps, 0, 1, 0).moveaxis(0, -1), self.lengths[:, None])
        return state.transpose(1, 0, 2) if self.is_batch_first else state

    def _reversed(self, x: GraphTensor) -> GraphTensor:
        return x[::-1] if self.lengths is None else reverse_sequence(x, self.lengths)


def _cell_functions(
    roles: dict[str, str],
    directions: int,
    names: Sequence[str] | None,
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> CellFunctions:
    """`roles` has the fields of `CellFunctions` that the cell uses, with their default names."""
    defaults = list(roles.values()) * directions
    names = [name.lower() for name in names or defaults]
    if len(names) != len(defaults):
        raise NotTraceable(f"it has {len(names)} activations in place of {len(defaults)}")
    if names == defaults and clip is None:
        return recurrence.USUAL

    supplies = {"alpha": list(alphas), "beta": list(betas)}
    functions = [_activation(name, supplies) for name in names]
    return CellFunctions(
        **{
            # The clip bounds the sums. An LSTM's c is none.
            role: _by_direction(functions[index :: len(roles)], None if role == "squash" else clip)
            for index, role in enumerate(roles)
        }
    )


def _activation(name: str, supplies: dict[str, list[float]]) -> Activation:
    """Only a function that has an alpha or a beta takes one from the supplies."""
    one_of("activations", name, *BY_RECURRENT_NAME)
    function = BY_RECURRENT_NAME[name]
    given = {}
    for key in inspect.signature(function).parameters.keys() & supplies.keys():
        if supplies[key]:
            given[key] = supplies[key].pop(0)
        elif name in _WITHOUT_DEFAULTS:
            raise NotTraceable(f"its activation {name} has no {key}")
    return functools.partial(function, **given)


def _by_direction(functions: list[Activation], clip: float | None) -> recurrence.TensorFunction:
    def activate(slots: SlotTensor) -> SlotTensor:
        x = GraphTensor(slots, np.float32)
        if clip is not None:
            x = minimum(maximum(x, -clip), clip)
        sides = [function(x[side]) for side, function in enumerate(functions)]
        return slots.builder.tensor(stack(sides, 0).data)

    return activate


@operator("RNN")
def rnn(
    x: GraphTensor,
    w: GraphTensor,
    r: GraphTensor,
    b: GraphTensor | None = None,
    sequence_lens: GraphTensor | None = None,
    initial_h: GraphTensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[GraphTensor, GraphTensor]:
    node = _Sequences(x, r, sequence_lens, direction, hidden_size, layout)
    if activations and len(activations) == 2:  # the default has two, whatever the direction
        activations = activations[: node.directions]
    if len(set(activations or ())) > 1 and (activation_alpha or activation_beta):
        raise NotTraceable("runtimes disagree on which direction gets which alpha and beta")
    roles = {"candidate": "tanh"}
    functions = _cell_functions(
        roles, node.directions, activations, activation_alpha, activation_beta, clip
    )
    input_bias, state_bias = node.biases(b, 1)
    sums = node.input_sums(w.mT, input_bias + state_bias)
    h = recurrence.rnn(sums, r.mT.data, node.initial(initial_h), functions)
    return node.output(h), node.final(h)


@operator("GRU")
def gru(
    x: GraphTensor,
    w: GraphTensor,
    r: GraphTensor,
    b: GraphTensor | None = None,
    sequence_lens: GraphTensor | None = None,
    initial_h: GraphTensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[GraphTensor, GraphTensor]:
    node = _Sequences(x, r, sequence_lens, direction, hidden_size, layout)
    roles = {"gate": "sigmoid", "candidate": "tanh"}
    functions = _cell_functions(
        roles, node.directions, activations, activation_alpha, activation_beta, clip
    )

    def ordered(weights: GraphTensor) -> GraphTensor:
        update, reset, candidate = cut(weights, [node.units] * 3, -1)
        return concatenate([reset, update, candidate], -1)

    input_bias, state_bias = node.biases(b, 3)
    gate_bias = pad(state_bias[..., : 2 * node.units], -1, 0, node.units)
    sums = node.input_sums(ordered(w.mT), ordered(input_bias + gate_bias))
    h = recurrence.gru(
        sums,
        ordered(r.mT).data,
        node.initial(initial_h),
        bool(linear_before_reset),
        state_bias[..., 2 * node.units :].data,
        functions,
    )
    return node.output(h), node.final(h)


@operator("LSTM")
def lstm(
    x: GraphTensor,
    w: GraphTensor,
    r: GraphTensor,
    b: GraphTensor | None = None,
    sequence_lens: GraphTensor | None = None,
    initial_h: GraphTensor | None = None,
    initial_c: GraphTensor | None = None,
    p: GraphTensor | None = None,
    *,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    input_forget: int = 0,
) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
    node = _Sequences(x, r, sequence_lens, direction, hidden_size, layout)
    roles = {"gate": "sigmoid", "candidate": "tanh", "squash": "tanh"}
    functions = _cell_functions(
        roles, node.directions, activations, activation_alpha, activation_beta, clip
    )
    if input_forget:
        for name in (activations or [])[::3]:
            one_of("with input_forget, the gates' activation", name.lower(), "sigmoid")

    def ordered(weights: GraphTensor) -> GraphTensor:
        i, o, f, *g = cut(weights, [node.units] * (weights.shape[-1] // node.units), -1)
        # With input_forget, f = 1 - sigmoid(i's sum) = sigmoid(-i's sum).
        return concatenate([i, *g, -i if input_forget else f, o], -1)

    peephole = None
    if p is not None:
        i, f, o = cut(ordered(p)[:, None], [node.units] * 3, -1)
        peephole = (i.data, f.data, o.data)
    input_bias, state_bias = node.biases(b, 4)
    h, c = recurrence.lstm(
        node.input_sums(ordered(w.mT), ordered(input_bias + state_bias)),
        ordered(r.mT).data,
        node.initial(initial_h),
        node.initial(initial_c),
        peephole,
        functions,
    )
    return node.output(h), node.final(h), node.final(c)
