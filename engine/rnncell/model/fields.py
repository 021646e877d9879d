"""Field types that the descriptor and its layers share."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rnncell.errors import DescriptorError

MAX_WIDTH = 65_536

DType = Literal["float32", "bfloat16", "float16", "int16", "int8"]
Width = Annotated[int, Field(strict=True, ge=1, le=MAX_WIDTH)]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
Real = Annotated[float, Field(strict=True, ge=-1e30, le=1e30)]  # finite in float32 too
TensorName = Annotated[str, Field(min_length=1, max_length=256)]


def plain_value(value: object) -> object:
    """A numpy scalar as Python's own, and a numpy type as its name."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return value


class Frozen(BaseModel):
    """Kernels trust its sizes, so every way to make one checks the fields, `model_copy` too."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise DescriptorError.summarizing(error) from None

        # Without this mark, pydantic would call it for nested models too, and their errors
        # would lose the path to the wrong field.
        __init__.__pydantic_base_init__ = True

    @model_validator(mode="before")
    @classmethod
    def _take_numpy(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: plain_value(value) for name, value in fields.items()}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        stated = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**(stated | changes))

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        return self.replace(**(update or {}))
