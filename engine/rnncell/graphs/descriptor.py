"""What a user says about a graph."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from rnncell.model.audio.descriptor import Audio
from rnncell.model.fields import Count, DType, Frozen, plain_value

_Shape = tuple[Annotated[Count, BeforeValidator(plain_value)], ...]
_Value = Annotated[JsonValue, BeforeValidator(plain_value)]


def _has_no_repeats(states: dict[str, str]) -> dict[str, str]:
    if len(set(states.values())) < len(states):
        raise ValueError("two inputs are paired with the same output")
    return states


class GraphDescriptor(Frozen):
    constants: dict[str, _Value] = Field(default={}, description="Inputs with fixed values.")
    shapes: dict[str, _Shape] = Field(default={}, description="Inputs' shapes in most calls.")
    states: Annotated[dict[str, str], AfterValidator(_has_no_repeats)] | None = Field(
        default=None, description="Each state's input, and the output that continues it."
    )
    audio: Audio | None = Field(default=None, description="Makes x and out samples.")
    dtype: DType = Field(default="float32", description="Of the large recurrent nodes' products.")

    @property
    def is_narrow(self) -> bool:
        return self.dtype != "float32"

    def stated_fields(self) -> dict[str, Any]:
        """Those that are not at their defaults, so that a field added later changes nothing."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def canonical_json(self) -> str:
        return json.dumps(self.stated_fields(), sort_keys=True, separators=(",", ":"))
