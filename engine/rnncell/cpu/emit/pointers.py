"""Annotations for arrays that compiled code indexes. Python gives a contiguous array, or None."""

from typing import Annotated, Any

from numba import types

Float32Pointer = Annotated[Any, types.CPointer(types.float32)]
Float64Pointer = Annotated[Any, types.CPointer(types.float64)]
Int64Pointer = Annotated[Any, types.CPointer(types.int64)]
