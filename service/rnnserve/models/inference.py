"""Forward and backward over whole sequences."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import rnncell
from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.support.resources.offload import COST_OF_VALUE, LOOP_COST, Offload
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.generation import Generate
from rnnserve.wire.problems import Problem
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
        if request.use_version is None:
            served = await self._catalogue.current(name, request.version)
        else:
            served = await self._catalogue.stored(name, request.use_version, request.version)
        inputs = named_inputs(request, served.model.signature)
        wanted = request.outputs
        has_map = request.inputs is not None
        if served.outline.has_fixed_names and not has_map:
            reply = await self.run(name, served, inputs, wanted, request.output_dtype, requester)
            return reply | {"version": served.version}

        main = served.model.signature.main_output
        gives_out = request.x is not None and wanted is None
        if gives_out and not has_map:
            wanted = [main]
        outputs = await self.run(name, served, inputs, wanted, request.output_dtype, requester)
        reply = {"out": outputs.pop(main)} if gives_out else {}
        if has_map or not gives_out:
            reply["outputs"] = outputs
        return reply | {"version": served.version}

    async def run(
        self,
        name: str,
        served: ServedModel,
        inputs: Tensors,
        outputs: list[str] | None,
        output_dtype: OutputDType,
        requester: Requester,
    ) -> dict[str, Any]:
        """The named outputs, or those of the model's signature."""
        wanted = None if outputs is None else tuple(outputs)
        form = wanted, *_shapes(inputs).items()
        cost = served.call_costs.get(form)
        if cost is None:
            cost = await self._checked_cost(name, served, inputs, outputs, requester)
            served.remember_call(form, cost)
        nbytes = cost.nbytes + arrays.reply_bytes(cost.values, requester.encoding, output_dtype)
        results = await self.compute(
            requester, cost.work, nbytes, _run, served.model, inputs, outputs, output_dtype
        )
        # Every call whose results' sizes depend on the inputs' values counts as this large.
        if cost.work > LOOP_COST:
            unforeseen = max(0, values_in(results.values()) - cost.values)
            await requester.memory.add(arrays.reply_bytes(unforeseen, requester.encoding))
        return results

    async def _checked_cost(
        self,
        name: str,
        served: ServedModel,
        inputs: Tensors,
        outputs: list[str] | None,
        requester: Requester,
    ) -> rnncell.Cost:
        """Refuses a call that the model cannot take. Its work includes the service's own."""
        model = served.model
        model.signature.check_inputs(inputs)
        model.signature.check_outputs(outputs or ())
        shapes = _shapes(inputs)
        if served.outline.has_slow_costs:
            cost = await self.compute(requester, LOOP_COST + 1, 0, model.cost, shapes)
        else:
            cost = model.cost(shapes, outputs)
        served.check_limits(cost)
        self._loaded.count_call(name, served, cost)
        work = cost.work + COST_OF_VALUE * values_in(inputs.values())
        return cost._replace(work=max(work, served.least_work))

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
        gradients = await self.compute(requester, work, nbytes, _backward, cell, request)
        return gradients | {"version": served.version}

    async def compute[Outcome](
        self,
        requester: Requester,
        work: int,
        nbytes: int,
        function: Callable[..., Outcome],
        *args: Any,
    ) -> Outcome:
        """Reserve the memory, and run the function where work of this size belongs."""
        owner = requester.caller.name
        self._offload.admit(owner, work)
        await requester.memory.add(nbytes)
        return await self._offload.run(owner, work, function, *args)


def named_inputs(request: Forward | Generate, signature: rnncell.Signature) -> dict[str, Any]:
    """By the signature's names, wherever the message has them."""
    inputs = {} if request.x is None else {signature.main_input: request.x}
    for tensors in request.named_tensors(), request.inputs or {}:
        for name, tensor in tensors.items():
            if name in inputs:
                raise Problem("invalid_request", f"the input {name!r:.260} is given twice")
            inputs[name] = tensor
    return inputs


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def for_engine(signature: rnncell.Signature, tensors: Tensors) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    for name, tensor in tensors.items():
        spec = signature.inputs.get(name)  # None for a gradient
        if spec and spec.sample_rate:  # the engine scales PCM by its type
            converted[name] = arrays.for_engine(tensor)
        else:
            converted[name] = arrays.as_input(name, tensor, spec.dtype if spec else "float32")
    return converted


def _run(
    model: rnncell.Model, inputs: Tensors, outputs: list[str] | None, output_dtype: OutputDType
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, array in model.run(for_engine(model.signature, inputs), outputs).items():
        results[name] = arrays.finite_result(name, array)
        if output_dtype is not None and name in model.signature.answers:
            results[name] = arrays.narrowed(array, output_dtype)
            if isinstance(results[name], np.ndarray):
                arrays.finite_result(f"{name} in {output_dtype}", results[name])
    return results


def _backward(cell: rnncell.Cell, request: Backward) -> dict[str, Any]:
    gradients = cell.differentiate(for_engine(cell.signature, request.tensors()), request.kind)
    reply: dict[str, Any] = {
        name: arrays.finite_result(name, array) for name, array in gradients.data.items()
    }
    if request.kind != "data":
        reply["weights"] = {
            name: arrays.finite_result(f"the gradient of {name}", array)
            for name, array in gradients.weights(request.naming).items()
        }
    return reply
