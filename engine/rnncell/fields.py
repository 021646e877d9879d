"""Field types that the descriptor and its layers share."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_WIDTH = 65_536

DType = Literal["float32", "bfloat16", "float16", "int8"]
Width = Annotated[int, Field(strict=True, ge=1, le=MAX_WIDTH)]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
Real = Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]  # finite in float32 too
TensorName = Annotated[str, Field(min_length=1, max_length=256)]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
