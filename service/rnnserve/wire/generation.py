"""The messages of generation."""

from typing import Annotated, Literal, Self, TypedDict

from pydantic import Field, model_validator

from rnnserve.wire.requests import (
    MAX_TENSORS,
    Epoch,
    ExactTensor,
    Owner,
    StrictMessage,
    Tensor,
    Version,
    WithTensors,
)

Feedback = Literal["value", "argmax", "sample"]

_MOST_LISTED = 65_536  # seeds or columns
_Natural = Annotated[int, Field(strict=True, ge=0, lt=2**64)]
_Naturals = Annotated[list[_Natural], Field(max_length=_MOST_LISTED, fail_fast=True)]


class GenerationFields(StrictMessage):
    steps: int = Field(strict=True, ge=1, lt=2**63, description="How many values or ids to give.")
    feedback: Feedback = Field("value", description="How an output becomes the next input.")
    temperature: float | None = Field(None, strict=True, ge=0, description="1 if absent.")
    top_k: int | None = Field(None, strict=True, ge=1, description="Sample among the best k.")
    seed: _Natural | _Naturals | None = Field(
        None, description="One for each row, or an integer that gives row i `seed + i`."
    )
    stop: _Naturals | None = Field(None, description="Ids that end a row.")
    feedback_to: _Naturals | None = Field(None, description="The input's columns that are fed.")
    known: Tensor = Field(None, description="The other columns, for each step after the first.")


class Generate(GenerationFields, WithTensors):
    """The prompt is given as forward's inputs are."""

    x: ExactTensor = Field(None, description="The main input, in the model's format.")
    inputs: dict[str, ExactTensor] | None = Field(
        None, max_length=MAX_TENSORS, description="Inputs by the names in the model's signature."
    )
    version: Version | None = Field(None, description="Refuse unless this is the current version.")
    use_version: Version | None = Field(None, description="Run on this stored version.")

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if self.x is None and self.inputs is None:
            raise ValueError("x: Field required, unless `inputs` is given")
        return self


class GenerateFromStream(GenerationFields):
    x: Tensor = Field(None, description="A further prompt: (T, C), or (T) ids.")
    epoch: Epoch | None = Field(None, description="Refuse unless the stream has this epoch.")
    owner: Owner | None = Field(None, description="For an admin: whose stream is meant.")


class GenerateReply(TypedDict):
    """`lengths` counts each row's steps, with the id that stopped it. The rest of `out` is zero."""

    out: Tensor
    lengths: Tensor
    version: str


class StreamGenerateReply(GenerateReply):
    """`seq` is the step from which it went on. The stream is still there."""

    seq: int
