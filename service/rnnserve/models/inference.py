"""Forward and backward over whole sequences."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import rnncell
from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.support.resources.offload import COST_OF_VALUE, Offload
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.requests import Backward, Forward, OutputDType
from rnnserve.wire.tensors import values_in

Tensors = Mapping[str, Any]  # as messages hold them


class Inference:
    def __init__(self, catalogue: Catalogue, loaded: LoadedModels, offload: Offload) -> None:
        self._catalogue = catalogue
        self._loaded = loaded
        self._offload = offload

    async def forward(self, name: str, request: Forward, requester: Requester) -> dict[str, Any]:
        """The members of `replies.Outputs`."""
        served = await self._catalogue.current(name, request.version)
        outputs = await self.run(
            served, request.tensors(), request.outputs, request.output_dtype, requester
        )
        return outputs | {"version": served.version}

    async def run(
        self,
        served: ServedModel,
        inputs: Tensors,
        outputs: list[str] | None,
        output_dtype: OutputDType,
        requester: Requester,
    ) -> dict[str, Any]:
        """The named outputs, or those of the model's signature."""
        model = served.model
        model.signature.check_inputs(inputs)
        model.signature.check_outputs(outputs or ())
        cost = model.cost(_shapes(inputs), outputs)
        served.check_limits(cost)
        work = max(cost.work + COST_OF_VALUE * values_in(inputs.values()), served.least_work)
        nbytes = cost.nbytes + arrays.reply_bytes(cost.values, requester.encoding, output_dtype)
        return await self._compute(
            requester, work, nbytes, _run, model, inputs, outputs, output_dtype
        )

    async def backward(self, name: str, request: Backward, requester: Requester) -> dict[str, Any]:
        """The members of `replies.BackwardReply`."""
        served = await self._catalogue.current(name, request.version)
        tensors = request.tensors()
        shapes = _shapes(tensors)
        cell = as_cell(served.model, "backward")
        cost = cell.backward_cost(shapes)
        served.check_limits(cost._replace(work=cell.cost(shapes).work))  # max_work is forward's
        await self._loaded.prepare_backward(name, served)
        work = cost.work + COST_OF_VALUE * values_in(tensors.values())
        nbytes = cost.nbytes + arrays.reply_bytes(cost.values, requester.encoding)
        gradients = await self._compute(requester, work, nbytes, _backward, cell, request)
        return gradients | {"version": served.version}

    async def _compute(
        self,
        requester: Requester,
        work: int,
        nbytes: int,
        function: Callable[..., dict[str, Any]],
        *args: Any,
    ) -> dict[str, Any]:
        owner = requester.caller.name
        self._offload.admit(owner, work)
        await requester.memory.add(nbytes)
        return await self._offload.run(owner, work, function, *args)


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _for_engine(signature: rnncell.Signature, tensors: Tensors) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, tensor in tensors.items():
        spec = signature.inputs.get(name)  # None for a gradient
        if spec is None or spec.dtype == "float32":
            converted[name] = arrays.finite_floats(name, tensor)
        else:
            converted[name] = arrays.for_engine(tensor)
    return converted


def _run(
    model: rnncell.Model, inputs: Tensors, outputs: list[str] | None, output_dtype: OutputDType
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, array in model.run(_for_engine(model.signature, inputs), outputs).items():
        results[name] = arrays.finite_result(name, array)
        if output_dtype is not None and name in model.signature.answers:
            results[name] = arrays.narrowed(array, output_dtype)
            if isinstance(results[name], np.ndarray):
                arrays.finite_result(f"{name} in {output_dtype}", results[name])
    return results


def _backward(cell: rnncell.Cell, request: Backward) -> dict[str, Any]:
    gradients = cell.differentiate(_for_engine(cell.signature, request.tensors()), request.kind)
    reply: dict[str, Any] = {
        name: arrays.finite_result(name, array) for name, array in gradients.data.items()
    }
    if request.kind != "data":
        reply["weights"] = {
            name: arrays.finite_result(f"the gradient of {name}", array)
            for name, array in gradients.weights(request.naming).items()
        }
    return reply
