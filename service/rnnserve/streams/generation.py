"""Generation, from a prompt or from where a stream stands. It changes nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import rnncell
from rnnserve.models import arrays
from rnnserve.models.capacity import exceeded
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.inference import Inference, for_engine, named_inputs
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.stores.records import Header
from rnnserve.streams.lookup import StreamLookup
from rnnserve.streams.states.layout import record_layout
from rnnserve.support.resources.offload import COST_OF_VALUE
from rnnserve.support.resources.requester import Requester
from rnnserve.support.settings import Settings
from rnnserve.wire.generation import Generate, GenerateFromStream, GenerationFields
from rnnserve.wire.tensors import values_in

Generating = Callable[[], rnncell.Generated]


class Generation:
    def __init__(
        self,
        catalogue: Catalogue,
        loaded: LoadedModels,
        lookup: StreamLookup,
        inference: Inference,
        settings: Settings,
    ) -> None:
        self._catalogue = catalogue
        self._loaded = loaded
        self._lookup = lookup
        self._inference = inference
        self._settings = settings

    async def from_prompt(
        self, name: str, request: Generate, requester: Requester
    ) -> dict[str, Any]:
        """The members of `GenerateReply`."""
        if request.use_version is None:
            served = await self._catalogue.current(name, request.version)
        else:
            served = await self._catalogue.stored(name, request.use_version, request.version)
        generator = _generator(served, request)
        signature = generator.prompt_signature
        inputs = named_inputs(request, signature)
        signature.check_inputs(inputs)
        cost = generator.cost(*generator.prompt_sizes(inputs[signature.main_input].shape))

        def generate() -> rnncell.Generated:
            return generator.from_prompt(for_engine(signature, inputs))

        values = values_in(inputs.values())
        return await self._run(served, request, requester, cost, values, generate)

    async def from_stream(
        self, name: str, id: str, request: GenerateFromStream, requester: Requester
    ) -> dict[str, Any]:
        """The members of `StreamGenerateReply`."""
        caller = requester.caller
        address = await self._lookup.address(name, id, caller, request.owner)
        stream = await self._lookup.snapshot(name, address, caller, request.epoch)
        served = stream.served
        generator = _generator(served, request)
        header = Header.unpack(stream.header)
        layout = record_layout(served)
        (state,) = layout.rows([layout.state(stream.checkpoint)])
        latest = layout.last_output(stream.checkpoint) if header.has_output else None

        frames = served.model.stream_signature.frames
        prompt = {} if request.x is None else {frames.main_input: request.x}
        prompt_steps = 0 if request.x is None else next(iter(request.x.shape), 0)

        def generate() -> rnncell.Generated:
            x = for_engine(frames, prompt).get(frames.main_input)
            return generator.from_stream(state, latest, x)

        cost = generator.cost(prompt_steps, 1)
        values = values_in(prompt.values())
        reply = await self._run(served, request, requester, cost, values, generate)
        return reply | {"seq": header.seq}

    async def _run(
        self,
        served: ServedModel,
        request: GenerationFields,
        requester: Requester,
        cost: rnncell.Cost,
        prompt_values: int,
        generate: Generating,
    ) -> dict[str, Any]:
        if cost.steps > self._settings.max_steps:
            fact = f"the prompt and `steps` make {cost.steps} steps"
            raise exceeded(fact, "max_steps", self._settings)
        served.check_limits(cost)
        await self._loaded.prepare_generation()
        work = max(cost.work + COST_OF_VALUE * prompt_values, served.least_work)
        nbytes = cost.nbytes + arrays.reply_bytes(cost.values, requester.encoding)
        checked = partial(_finite, request, generate)
        generated = await self._inference.compute(requester, work, nbytes, checked)
        return {**generated._asdict(), "version": served.version}


def _generator(served: ServedModel, request: GenerationFields) -> rnncell.Generator:
    options = rnncell.GenerationOptions(
        steps=request.steps,
        feedback=request.feedback,
        temperature=request.temperature,
        top_k=request.top_k,
        seed=request.seed,
        stop=request.stop,
        feedback_to=request.feedback_to,
        known=None if request.known is None else arrays.for_engine(request.known),
    )
    return rnncell.Generator(served.model, options)


def _finite(request: GenerationFields, generate: Generating) -> rnncell.Generated:
    if request.known is not None:
        arrays.finite_floats("known", request.known)
    generated = generate()
    arrays.finite_result("the generated output", generated.out)
    return generated
