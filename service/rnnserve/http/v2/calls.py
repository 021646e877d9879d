"""What an inference request means here: a forward, or a step of the stream that its sequence is."""

import hashlib
import re
import secrets
from contextlib import suppress

import rnncell
from rnnserve.http.v2.messages import InferCall, InferResult
from rnnserve.models import arrays
from rnnserve.service import Service
from rnnserve.support.keys import Caller
from rnnserve.support.resources.requester import Requester
from rnnserve.wire.encodings import validate
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import NAME_PATTERN, OpenStream, Step
from rnnserve.wire.tensors import Array

_NAME = re.compile(NAME_PATTERN)
_EPOCH_PREFIX = "v2-"  # marks the streams that a sequence began, which another may replace


async def run(service: Service, name: str, call: InferCall, requester: Requester) -> InferResult:
    given = call.parameters
    if given.sequence_id:
        # The store names the version: the latest that this worker has loaded may have other axes.
        record = await service.catalogue.record(name)
        served = service.loaded.get(name, record.version) if record.version else None
        model = served.model if served else await service.catalogue.interface_of(record)
        return await _SequenceStep(service, name, model, call, requester).run()
    if given.sequence_start or given.sequence_end or given.seq != "any":
        raise Problem("invalid_request", "a sequence needs a non-zero or non-empty sequence_id")
    return await _forward(service, name, call, requester)


def stream_id(sequence_id: int | str) -> str:
    """The id as it is written or, if that is no plain name, its hash.

    An id with : or @ could name a stream, but sequences that are stored have its hash.
    """
    text = str(sequence_id)
    if _NAME.fullmatch(text):
        return text
    return "sha256-" + hashlib.sha256(text.encode()).hexdigest()


async def _forward(
    service: Service, name: str, call: InferCall, requester: Requester
) -> InferResult:
    served = await service.catalogue.current(name)
    wanted = list(call.outputs) or None
    dtype = call.parameters.output_dtype
    outputs = await service.inference.run(name, served, call.inputs, wanted, dtype, requester)
    return InferResult(outputs, {"version": served.version})


def _has_sizes_of(spec: rnncell.TensorSpec, tensor: Array) -> bool:
    sizes = zip(spec.shape, tensor.shape, strict=False)
    return all(isinstance(size, str) or size == given for size, given in sizes)


class _SequenceStep:
    """One request of a sequence. All that it does, it does to one stream.

    Making it refuses all that can be refused before the stream moves.
    """

    def __init__(
        self,
        service: Service,
        name: str,
        model: rnncell.Model,
        call: InferCall,
        requester: Requester,
    ) -> None:
        self._service = service
        self._name = name
        self._signature = model.signature
        self._streams = model.stream_signature
        self._call = call
        self._requester = requester
        self._id = stream_id(call.parameters.sequence_id)
        self._check()
        self._request = self._as_step()

    @property
    def _caller(self) -> Caller:
        return self._requester.caller._replace(is_admin=False)  # its ids mean only its own

    async def run(self) -> InferResult:
        given = self._call.parameters
        request = self._request
        states = self._wanted_states() if self._call.outputs else {}
        is_new = False
        if given.sequence_start:
            request.epoch, is_new = await self._start()
        try:
            if request.epoch is None and (given.sequence_end or states):
                # Another start may take the id meanwhile.
                streams = self._service.streams
                request.epoch = await streams.epoch(self._name, self._id, self._caller)
            outputs, seq = await self._step(request)
        except Problem as problem:
            if is_new:
                await self._close(request.epoch)
            if problem.code != "stream_not_found":
                raise
            raise Problem(
                "invalid_request",
                f"sequence {given.sequence_id!r} is not open: "
                "its first request needs the START flag",
            ) from None
        if states:
            outputs |= await self._read_states(states, request.epoch, seq)
        if self._call.outputs:
            outputs = {name: outputs[name] for name in self._call.outputs if name in outputs}
        if given.sequence_end:
            await self._close(request.epoch)
        return InferResult(outputs, {"seq": seq})

    def _check(self) -> None:
        call, signature = self._call, self._signature
        given = call.parameters
        for name in call.outputs:
            if name not in signature.outputs:
                known = ", ".join(signature.outputs)
                raise Problem("invalid_request", f"a sequence has no {name!r:.80}, only {known}")
        if given.sequence_start and given.seq not in (1, "any"):
            raise Problem("invalid_request", f"a sequence starts at seq 1, got {given.seq!s:.40}")
        if signature.main_input not in call.inputs:
            raise Problem("invalid_request", f"the input {signature.main_input} is missing")
        for name in call.inputs:
            if name not in signature.inputs:
                raise signature.refusal_of(name, signature.inputs)
            if name in signature.states and not given.sequence_start:
                states = " and ".join(signature.states)
                raise Problem("invalid_request", f"only a sequence's first request takes {states}")

    def _wanted_states(self) -> dict[str, str]:
        """Their outputs' names, by their inputs'."""
        asked = self._call.outputs.keys() - self._streams.frames.outputs.keys()
        return {name: output for name, output in self._signature.states.items() if output in asked}

    def _as_step(self) -> Step:
        given = self._call.parameters
        inputs = self._call.inputs
        if given.sequence_start:
            states = self._signature.states
            inputs = {name: tensor for name, tensor in inputs.items() if name not in states}
        frames = self._streams.frames_from_batch_of_one(inputs)
        x = frames.pop(self._streams.frames.main_input)
        fields: dict[str, object] = {"x": x, "seq": given.seq}
        if frames:
            fields["inputs"] = frames
        if given.output_dtype:
            fields["output_dtype"] = given.output_dtype
        if self._streams.audio:
            fields["end"] = given.sequence_end
        return validate(Step, fields)

    async def _step(self, request: Step) -> tuple[dict[str, Array], int]:
        """The outputs, and the `seq` that the stream has reached."""
        steps = self._service.steps
        pending = await steps.submit(self._name, self._id, request, self._requester)
        reply = await steps.reply(pending)
        assert pending.served
        streams = pending.served.model.stream_signature
        if streams is not self._streams and streams.frames.outputs == self._streams.frames.outputs:
            streams = self._streams  # a stream on an older version answers in the current format
        main = streams.frames.main_output
        outputs = {main: streams.to_batch_of_one(main, reply[pending.served.frames.output_name])}
        for name, further in reply.get("outputs", {}).items():
            outputs[name] = streams.to_batch_of_one(name, further)
        return outputs, reply["seq"]

    async def _start(self) -> tuple[str, bool]:
        """The stream's epoch, and whether it is new: this request may repeat its opening one.

        As in Triton, a start replaces a live sequence. It does not if it has a `seq`, which makes
        it a repeat or a conflict. It never replaces a stream that was opened otherwise.
        """
        streams = self._service.streams
        epoch = _EPOCH_PREFIX + secrets.token_hex(8)
        states = {
            name: self._streams.state_from_batch_of_one(name, tensor)
            for name, tensor in self._call.inputs.items()
            if name in self._signature.states
        }
        request = validate(OpenStream, {"states": states, "epoch": epoch})
        try:
            await streams.open(self._name, self._id, request, self._caller)
        except Problem as problem:
            if problem.code != "stream_exists":
                raise
            info = await streams.read(self._name, self._id, self._caller)
            live = str(info["epoch"])
            if not live.startswith(_EPOCH_PREFIX):
                raise
            if self._call.parameters.seq != "any":
                return live, False
            await self._try_out()
            await self._close(live)
            await streams.open(self._name, self._id, request, self._caller)
        return epoch, True

    async def _try_out(self) -> None:
        """A request that would be refused must replace nothing."""
        inputs = self._call.inputs
        main = self._signature.main_input
        if _has_sizes_of(self._signature.inputs[main], inputs[main]):
            await _forward(self._service, self._name, self._call, self._requester)
            return
        for name, tensor in inputs.items():  # a graph of a fixed length cannot run this chunk whole
            if not arrays.is_finite(tensor):
                raise arrays.not_finite(name)

    async def _read_states(
        self, states: dict[str, str], epoch: int | str | None, seq: int
    ) -> dict[str, Array]:
        info = await self._service.streams.read(self._name, self._id, self._caller, epoch)
        if info["seq"] != seq:
            detail = f"step {seq} was taken, but so was another before its state could be read"
            raise Problem("seq_conflict", detail)
        held = info["states"]
        return {
            output: self._streams.to_batch_of_one(output, held[name])
            for name, output in states.items()
            if name in held
        }

    async def _close(self, epoch: int | str | None) -> None:
        with suppress(Problem):  # its ttl will end it; the step's own outcome matters more
            await self._service.streams.close(self._name, self._id, self._caller, epoch)
