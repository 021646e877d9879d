"""Forward and backward over whole sequences."""

from typing import Any

import numpy as np

from rnncell import step_tensors
from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.compiler import Compiler
from rnnserve.models.served import Model
from rnnserve.models.signature import steps_and_batch
from rnnserve.support.offload import COST_OF_VALUE, Offload
from rnnserve.support.problems import Problem
from rnnserve.wire.requests import Backward, Forward, Inputs
from rnnserve.wire.tensors import values_in

_RESULTS = ("y", "out", "h_n", "c_n")


class Inference:
    def __init__(self, catalogue: Catalogue, compiler: Compiler, offload: Offload) -> None:
        self._catalogue, self._compiler, self._offload = catalogue, compiler, offload

    async def forward(self, name: str, request: Forward) -> dict[str, Any]:
        """The members of `replies.Outputs`."""
        model = await self._catalogue.current(name, request.version)
        outputs = _outputs(model, request.outputs)
        gates = [output for output in outputs if output not in _RESULTS]
        cost = max(_cost(model, request, keeps_gates=bool(gates)), model.least_cost)
        self._offload.admit(cost)
        return await self._offload.run(cost, _forward, model, request, outputs, gates)

    async def backward(self, name: str, request: Backward) -> dict[str, Any]:
        """The members of `replies.Gradients`."""
        model = await self._catalogue.current(name, request.version)
        # The weights' gradients are as large as the weights, however short the sequence.
        cost = 3 * _cost(model, request, keeps_gates=True) + COST_OF_VALUE * model.cost(1, 1)
        await self._compiler.prepare(model.descriptor, backward=True)
        self._offload.admit(cost)
        return await self._offload.run(cost, _backward, model, request)


def _outputs(model: Model, wanted: list[str] | None) -> list[str]:
    descriptor = model.descriptor
    states = ["h_n", "c_n"] if descriptor.kind == "lstm" else ["h_n"]
    if wanted is None:
        return [model.output_name, *states]
    gates = [gate + sweep.suffix for sweep in descriptor.scans for gate in step_tensors(descriptor)]
    known = ["y", "out", *states, *gates]
    for output in wanted:
        if output not in known:
            raise Problem(
                "invalid_request",
                f"outputs: this cell has no {output!r:.80}; it has {', '.join(known):.600}",
            )
    return list(dict.fromkeys(wanted))


def _cost(model: Model, request: Inputs, *, keeps_gates: bool) -> int:
    cost = COST_OF_VALUE * values_in(vars(request).values())
    shape = request.x.shape
    if len(shape) != len(model.x_axes):  # the engine refuses it, and says why
        return cost
    steps, batch = steps_and_batch(model.x_axes, shape)
    model.check_limits(steps, batch, keeps_gates=keeps_gates)
    return cost + model.cost(steps, batch)


def _floats(request: Inputs, *names: str) -> dict[str, Any]:
    given = vars(request)
    return {n: arrays.finite_floats(n, given[n]) for n in names if given[n] is not None}


def _inputs(model: Model, request: Inputs) -> dict[str, Any]:
    inputs = _floats(request, "h0", "c0", "attention")
    if model.descriptor.takes_ids:
        inputs["x"] = arrays.for_engine(request.x)
    else:
        inputs["x"] = arrays.finite_floats("x", request.x)
    if request.lengths is not None:
        inputs["lengths"] = arrays.for_engine(request.lengths)
    return inputs


def _forward(
    model: Model, request: Forward, outputs: list[str], gates: list[str]
) -> dict[str, Any]:
    result = model.cell.forward(**_inputs(model, request), gates=gates)
    reply: dict[str, Any] = {}
    for name in outputs:
        array = getattr(result, name) if name in _RESULTS else (result.gates or {})[name]
        reply[name] = arrays.finite_result(name, array)
        if request.output_dtype is not None and name in ("y", "out"):
            reply[name] = narrow = arrays.narrowed(array, request.output_dtype)
            if isinstance(narrow, np.ndarray):
                arrays.finite_result(f"{name} in {request.output_dtype}", narrow)
    reply["version"] = model.version
    return reply


def _backward(model: Model, request: Backward) -> dict[str, Any]:
    upstream = _floats(request, "dy", "dout", "dh_n", "dc_n")
    result = model.cell.forward(**_inputs(model, request), train=True)
    gradients = model.cell.backward(result, kind=request.kind, **upstream)
    reply: dict[str, Any] = {
        name: arrays.finite_result(name, array)
        for name in ("dx", "dh0", "dc0", "dattention")
        if (array := getattr(gradients, name)) is not None
    }
    if request.kind != "data":
        reply["weights"] = {
            name: arrays.finite_result(f"the gradient of {name}", array)
            for name, array in gradients.weights(request.naming).items()
        }
    reply["version"] = model.version
    return reply
