"""The messages that callers send."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    RootModel,
    StrictBool,
    StrictInt,
    WithJsonSchema,
    model_validator,
)

from rnnserve.wire import tensors
from rnnserve.wire.problems import Problem

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
ID_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,127}"  # of a stream
OWNER_PATTERN = r"[A-Za-z0-9._/-]{0,97}"  # a key's name, or KEY/SPACE for a token
MAX_STREAMS_PER_STEP = 16_384
MAX_TENSORS = 2048  # that one request names
MAX_FIELDS = 256  # of a message, with the tensors that go by name

_TENSOR_SCHEMA = {
    "anyOf": [
        {"type": "array", "items": {"type": ["array", "number"]}, "description": "Nested lists."},
        {
            "type": "object",
            "required": ["shape", "dtype", "data"],
            "additionalProperties": False,
            "properties": {
                "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "dtype": {"enum": list(tensors.DTYPES)},
                "data": {"type": "string", "description": "Little-endian bytes; base64 in JSON."},
                "scale": {"type": "number", "description": "value = (code - shift) / scale"},
                "shift": {"type": "number"},
            },
        },
    ]
}

Tensor = Annotated[Any, PlainValidator(tensors.decode), WithJsonSchema(_TENSOR_SCHEMA)]
_EXACT_FORMS = [
    {"type": "array", "items": {"type": ["array", "number", "boolean"]}},
    {"type": ["number", "boolean"], "description": "A tensor of no axes."},
    _TENSOR_SCHEMA["anyOf"][1],
]
# For an input of any type: it is rounded only once its model, and so its type, is known.
ExactTensor = Annotated[
    Any, PlainValidator(tensors.decode_exactly), WithJsonSchema({"anyOf": _EXACT_FORMS})
]
Name = Annotated[str, Field(strict=True, pattern=f"^{NAME_PATTERN}$")]
StreamName = Annotated[str, Field(strict=True, pattern=f"^{ID_PATTERN}$")]
Owner = Annotated[str, Field(strict=True, pattern=f"^{OWNER_PATTERN}$")]
Version = Annotated[str, Field(strict=True, max_length=64)]
Naming = Literal["native", "torch"]
Seq = StrictInt | Literal["any"]
Epoch = (
    Annotated[int, Field(strict=True, ge=0, lt=2**64)]
    | Annotated[str, Field(strict=True, pattern=r"^[A-Za-z0-9._-]{1,64}$")]
)

_Entry = TypeVar("_Entry")  # a `type` statement would put the alias's name in the OpenAPI document

# A refusal names the first fault only: listing them all takes far longer than parsing does.
PerStream = Annotated[list[_Entry], Field(max_length=MAX_STREAMS_PER_STEP, fail_fast=True)]


class StrictMessage(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class OutputCodes(StrictMessage):
    """Eight-bit codes: q = saturate(round_even(value * scale + shift))."""

    dtype: Literal["uint8", "int8"]
    scale: float = Field(ge=1e-37, le=1e38)
    shift: float = Field(0.0, ge=-1e38, le=1e38)


OutputDType = Literal["float32", "bfloat16", "float16"] | OutputCodes | None


class NamedWeights(RootModel[dict[str, Tensor]]):
    """Tensors by their native or PyTorch names."""


def _decode_named(value: Any) -> Any:
    if value is None:
        return None
    if type(value) in (bool, int, float, str, bytes):
        raise ValueError(
            "Extra inputs are not permitted, except for the model's tensors. "
            "Forward takes one of no axes in `inputs`"
        )
    return tensors.decode(value)


_NamedTensor = Annotated[
    Any,
    PlainValidator(_decode_named),
    WithJsonSchema({"anyOf": [*_TENSOR_SCHEMA["anyOf"], {"type": "null"}]}),
]


class WithTensors(StrictMessage):
    """Besides its fields, it takes tensors by the names in the model's signature."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _NamedTensor]

    def named_tensors(self) -> dict[str, Any]:
        named = self.__pydantic_extra__
        return {name: each for name, each in named.items() if each is not None} if named else {}


def _merged(by_name: dict[str, Any], in_map: dict[str, Any]) -> dict[str, Any]:
    for name in by_name.keys() & in_map.keys():
        raise Problem("invalid_request", f"{name!r:.80} is given twice")
    return by_name | in_map


class WithInput(WithTensors):
    x: Tensor

    def tensors(self) -> dict[str, Any]:
        return {"x": self.x, **self.named_tensors()}


class Forward(WithTensors):
    """Give `x`, `inputs` or both. A cell's other inputs, such as `h0`, may also go by name."""

    x: ExactTensor = Field(
        None,
        description="The main input. A cell's is (T, N, C) in its format, or (T, N) ids.",
    )
    inputs: dict[str, ExactTensor] | None = Field(
        None, max_length=MAX_TENSORS, description="Inputs by the names in the model's signature."
    )
    outputs: list[str] | None = Field(
        None,
        max_length=MAX_TENSORS,
        description="The outputs to give, which may be a cell's gate activations.",
    )
    output_dtype: OutputDType = Field(None, description="Of the outputs that are no states.")
    version: Version | None = Field(None, description="Refuse unless this is the current version.")
    use_version: Version | None = Field(None, description="Run on this stored version.")

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if self.x is None and self.inputs is None:
            raise ValueError("x: Field required, unless `inputs` is given")
        return self


class Backward(WithInput):
    """Forward's inputs, and each output's gradient under the output's name with a `d` before it."""

    version: Version = Field(description="The version that the gradients are meant for.")
    kind: Literal["all", "data", "weights"] = "all"
    naming: Naming = "native"


class Rollback(StrictMessage):
    version: Version | None = Field(None, description="Any stored one. The one before if absent.")


class OpenStream(WithTensors):
    """States that are not given are zero. A cell's `h0` and `c0` may also go by name."""

    states: dict[str, Tensor] | None = Field(
        None, max_length=MAX_TENSORS, description="By their inputs' names, as a read gives them."
    )
    fork_of: StreamName | None = Field(
        None, description="Begin with this stream's state and version."
    )
    fork_epoch: Epoch | None = Field(None, description="Refuse unless `fork_of` has this epoch.")
    fork_owner: Owner | None = Field(None, description="For an admin: whose `fork_of` is meant.")
    resume: bool = Field(False, strict=True, description="If the id is live, give that stream.")
    version: Version | None = Field(None, description="The current version if absent.")
    ttl: float | None = Field(None, strict=True, gt=0, le=1e9, description="Idle seconds.")
    epoch: Epoch | None = Field(None, description="Give one to make the request safe to repeat.")

    def named_tensors(self) -> dict[str, Any]:
        return (
            _merged(super().named_tensors(), self.states)
            if self.states
            else super().named_tensors()
        )

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.fork_of is not None and (self.states or self.named_tensors()):
            raise ValueError("give either fork_of or a state, not both")
        if self.fork_of is None and (self.fork_epoch, self.fork_owner) != (None, None):
            raise ValueError("fork_epoch needs fork_of, and so does fork_owner")
        return self


class Migrate(StrictMessage):
    version: Version | None = Field(None, description="The current version if absent.")


class WithFrames(WithInput):
    """A cell's further input, `attention`, may also go by name."""

    inputs: dict[str, ExactTensor] | None = Field(
        None, max_length=MAX_TENSORS, description="The model's further inputs, each shaped as x is."
    )

    def further_inputs(self) -> dict[str, Any]:
        named = self.named_tensors()
        return _merged(named, self.inputs) if self.inputs else named

    @model_validator(mode="before")
    @classmethod
    def _end_needs_no_samples(cls, fields: Any) -> Any:
        if type(fields) is dict and "x" not in fields and fields.get("end"):
            return {**fields, "x": []}
        return fields


class Step(WithFrames):
    x: Tensor = Field(description="(T, C); (T) ids with an embedding; (T) samples of audio.")
    seq: Seq = Field(description="1 for the first step, then one more each time.")
    epoch: Epoch | None = None
    end: StrictBool = Field(False, description="For audio: x is its last, so give all the rest.")
    output_dtype: OutputDType = None


class StepMany(WithFrames):
    streams: PerStream[StreamName] = Field(min_length=1)
    x: Tensor = Field(description="(T, S, C); (T, S) ids, or samples of audio.")
    seq: PerStream[Seq] | Literal["any"]
    epoch: PerStream[Epoch | None] | None = None
    lengths: Tensor | None = None
    end: StrictBool | PerStream[StrictBool] = Field(False, description="For all, or for each.")
    output_dtype: OutputDType = None

    @model_validator(mode="after")
    def _one_entry_per_stream(self) -> Self:
        count = len(self.streams)
        if len(set(self.streams)) != count:
            raise ValueError("streams must be distinct")
        for field, entries in ("seq", self.seq), ("epoch", self.epoch), ("end", self.end):
            if isinstance(entries, list) and len(entries) != count:
                raise ValueError(f"{field} has {len(entries)} entries for {count} streams")
        return self


class LiveOptions(StrictMessage):
    """The query of a live socket."""

    format: Literal["f32", "s16", "mulaw"] = "f32"
    rate: int | None = Field(None, ge=4000, le=384_000, description="The model's own if absent.")


class NewToken(StrictMessage):
    model: Name = Field(description="The only model that it may use.")
    ttl: float = Field(600, strict=True, gt=0, le=86_400, description="Seconds until it expires.")
    space: str | None = Field(
        None,
        min_length=1,
        max_length=256,
        description="A key's tokens with the same space share their streams. A new one if absent.",
    )


class SocketStep(Step):
    """On a WebSocket, a step on one stream names it."""

    stream: StreamName


class SocketOpen(OpenStream):
    open: StreamName


class SocketClose(StrictMessage):
    close: StreamName
    epoch: Epoch | None = None
