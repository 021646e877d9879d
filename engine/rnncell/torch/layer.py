"""One layer's call, in both directions, as a node of PyTorch's autograd."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from rnncell.cell import Cell
from rnncell.errors import StateError
from rnncell.model.calls.kinds import WantedGradients
from rnncell.model.number_types import Floats
from rnncell.results import Result
from rnncell.torch.batches import DenseBatch
from rnncell.torch.eligibility import suits_engine
from rnncell.torch.threads import on_pytorchs_threads

Derivatives = Sequence[Tensor | None]


@dataclass(frozen=True)
class EngineCall:
    """A call's *inputs* are x, the states and the weights. Its *outputs* are y and the states."""

    mode: str  # as `nn.RNNBase` has it
    batch: DenseBatch
    weight_names: Sequence[str]  # as if this were the module's first layer

    def run(self, cell: Cell, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return _Differentiable.apply(self, cell, *inputs)  # type: ignore[no-any-return]
        return self.outputs(self.forward(cell, inputs, train=False))

    def split(self, inputs: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any]]:
        """x, the states and the weights."""
        first_weight = len(inputs) - len(self.weight_names)
        return inputs[0], inputs[1:first_weight], inputs[first_weight:]

    def forward(self, cell: Cell, inputs: Sequence[Tensor], train: bool) -> Result:
        x, states, _ = self.split(inputs)
        with on_pytorchs_threads():
            return cell.forward(
                self.batch.padded(x.numpy(force=True)),
                *(state.numpy(force=True) for state in states),
                lengths=self.batch.lengths,  # type: ignore[misc]
                train=train,
            )

    def outputs(self, result: Result) -> tuple[Tensor, ...]:
        arrays = (self.batch.unpadded(result.y), result.h_n, result.c_n)
        return tuple(torch.from_numpy(array) for array in arrays if array is not None)

    def backward(
        self, tape: _HeldTape, upstream: Derivatives, wanted: Sequence[bool]
    ) -> Derivatives:
        x_wanted, states_wanted, weights_wanted = self.split(wanted)
        data_wanted = x_wanted or any(states_wanted)
        kind: WantedGradients = "all"
        if not data_wanted:
            kind = "weights"
        elif not any(weights_wanted):
            kind = "data"

        dy, *dstates = (None if each is None else each.numpy(force=True) for each in upstream)
        if dy is not None:
            dy = self.batch.padded(dy)
        with on_pytorchs_threads():
            gradients = tape.cell.backward(tape.result, dy, *dstates, kind=kind)  # type: ignore[misc, arg-type]

        by_name = gradients.data
        if x_wanted:
            by_name["dx"] = self.batch.unpadded(by_name["dx"])
        if any(weights_wanted):
            by_name |= gradients.weights("torch")
        names = ["dx", *("dh0", "dc0")[: len(states_wanted)], *self.weight_names]
        return [
            torch.from_numpy(by_name[name]) if is_wanted else None
            for name, is_wanted in zip(names, wanted, strict=True)
        ]

    def check_unchanged(self, cell: Cell, inputs: Sequence[Tensor]) -> None:
        """Autograd does not notice a change through `.data`."""
        _, _, weights = self.split(inputs)
        arrays = [weight.numpy(force=True) for weight in weights]
        if not cell.holds(dict(zip(self.weight_names, arrays, strict=True))):
            raise StateError(
                "this backward needs the weights of its forward, but they have changed"
            )

    def backward_by_pytorch(
        self, inputs: Sequence[Tensor], upstream: Derivatives, wanted: Sequence[bool]
    ) -> Derivatives:
        """Run the layer again on PyTorch's kernel, whose gradients have derivatives themselves."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views keep the inputs apart, where one is used twice or was computed from another.
            inputs = [tensor.view_as(tensor) for tensor in inputs]
            outputs = self._forward_by_pytorch(inputs)
        used = [place for place, gradient in enumerate(upstream) if gradient is not None]
        gradients = torch.autograd.grad(
            [outputs[place] for place in used],
            list(itertools.compress(inputs, wanted)),
            [gradient for gradient in upstream if gradient is not None],
            create_graph=create_graph,
            allow_unused=True,
        )
        remaining = iter(gradients)
        return [next(remaining) if is_wanted else None for is_wanted in wanted]

    def _forward_by_pytorch(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        x, states, weights = self.split(inputs)
        kernel = getattr(torch, self.mode.lower())
        hx = states if self.mode == "LSTM" else states[0]
        settings = {
            "has_biases": "bias_ih_l0" in self.weight_names,
            "num_layers": 1,
            "dropout": 0.0,
            "train": True,
            "bidirectional": "weight_ih_l0_reverse" in self.weight_names,
        }
        if self.batch.batch_sizes is None:
            return tuple(kernel(x, hx, weights, **settings, batch_first=False))
        return tuple(kernel(x, self.batch.batch_sizes, hx, weights, **settings))


_NOTHING: Floats = np.empty(0, np.float32)
_tapes: WeakValueDictionary[int, _HeldTape] = WeakValueDictionary()


class _HeldTape:
    """What the engine keeps for backward.

    Autograd frees only tensors after a backward, and checkpointing drops only tensors. So the tape
    is owned by a *ticket*: a tensor under whose address the tape can be found.
    """

    def __init__(self, cell: Cell, result: Result) -> None:
        self.cell = cell
        self.result = replace(result, y=_NOTHING, out=_NOTHING)  # backward does not read them
        self._memory = np.zeros(1, np.float32)
        self.__array_interface__ = self._memory.__array_interface__

    def ticket(self) -> Tensor:
        ticket = torch.from_numpy(np.asarray(self))  # the array refers to this object
        _tapes[ticket.data_ptr()] = self
        return ticket


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: EngineCall, cell: Cell, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = call.forward(cell, inputs, train=True)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(_HeldTape(cell, result).ticket(), *inputs)
        return call.outputs(result)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *upstream: Tensor | None) -> Derivatives:
        call: EngineCall = ctx.call
        ticket, *inputs = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2:]
        given = [gradient for gradient in upstream if gradient is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        # There is none if a hook on saved tensors has kept only a copy of the ticket.
        tape = _tapes.get(ticket.data_ptr())
        if tape is None or torch.is_grad_enabled() or not suits_engine(given):
            if tape is not None:
                call.check_unchanged(tape.cell, inputs)
            return (None, None, *call.backward_by_pytorch(inputs, upstream, wanted))
        return (None, None, *call.backward(tape, upstream, wanted))
