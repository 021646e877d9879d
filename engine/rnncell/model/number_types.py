"""The number types in which callers hand tensors over and take them back."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike, NDArray

from rnncell.errors import TensorError
from rnncell.model.fields import plain_value

Floats = NDArray[np.float32]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
}
_FLOAT32 = FLOAT_TYPES["float32"]
_FLOAT16 = FLOAT_TYPES["float16"]
_INT64 = np.dtype(np.int64)
_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)

Converter = Callable[[NDArray[Any], np.dtype[Any]], NDArray[Any]]
_float16_converter: Converter | None = None


def set_float16_converter(converter: Converter) -> None:
    """Replace numpy's slow conversion between float16 and float32 by one with the same results."""
    global _float16_converter
    _float16_converter = converter


@dataclass(frozen=True)
class Quantization:
    """Eight-bit codes for real values: q = saturate(round_even(v * scale + shift))."""

    dtype: Literal["uint8", "int8"]
    scale: float
    shift: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", plain_value(self.dtype))
        if self.dtype not in ("uint8", "int8"):
            raise TensorError(f"quantized values must be uint8 or int8, got {self.dtype}")
        if not is_between(self.scale, _SMALLEST, _LARGEST):
            raise TensorError(f"scale must be a positive float32 number, got {self.scale!r}")
        if not is_between(self.shift, -_LARGEST, _LARGEST):
            raise TensorError(f"shift must be a finite float32 number, got {self.shift!r}")

    def encode(self, values: Floats) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            codes = values * np.float32(self.scale) + np.float32(self.shift)
        if np.isnan(codes).any():
            raise TensorError(f"the result holds NaN, for which {self.dtype} has no code")
        limits = np.iinfo(self.dtype)
        return np.clip(np.rint(codes), limits.min, limits.max).astype(self.dtype)

    def decode(self, codes: NDArray[Any]) -> Floats:
        with np.errstate(over="ignore"):
            return (codes.astype(np.float32) - np.float32(self.shift)) / np.float32(self.scale)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A uint8 or int8 array that stands for (values - shift) / scale."""

    values: NDArray[Any]
    scale: float
    shift: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", as_array("values", self.values))
        _ = self.quantization

    @property
    def quantization(self) -> Quantization:
        dtype: Any = self.values.dtype.name
        return Quantization(dtype, self.scale, self.shift)


OutputDType = DTypeLike | Quantization | None


def is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) <= high


def as_array(name: str, value: object) -> NDArray[Any]:
    """`value` as numpy sees it, without a copy where it is an array already."""
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # the last two come from PyTorch
        raise TensorError(f"{name} is not an array of numbers: {error}") from None


def as_float32(name: str, value: object, *, copy: bool = False) -> Floats:
    """Real numbers as C-contiguous, aligned, native float32. Too large ones become infinite."""
    if type(value) is ndarray and value.dtype is _FLOAT32 and not copy:
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    if isinstance(value, Quantized):
        value = value.quantization.decode(value.values)
    array = as_array(name, value)
    if array.dtype.kind == "b" or not np.can_cast(array.dtype, _FLOAT32, "same_kind"):
        raise TensorError(f"{name} must hold real numbers, got {array.dtype.name}")
    return converted(array, _FLOAT32, copy or not array.flags.aligned)


def converted(array: NDArray[Any], dtype: np.dtype[Any], copy: bool = False) -> NDArray[Any]:
    """C-contiguous in this type. Too large values become infinite."""
    with np.errstate(over="ignore"):
        is_float16 = {array.dtype, dtype} == {_FLOAT16, _FLOAT32}
        if is_float16 and _float16_converter and isinstance(array, ndarray):  # not on a GPU
            return _float16_converter(array, dtype)
        return array.astype(dtype, order="C", copy=copy)


def as_indices(name: str, value: object) -> NDArray[np.int64]:
    """Integers as C-contiguous, aligned, native int64."""
    array = as_array(name, value)
    if array.dtype.kind not in "iu" and array.size:  # numpy takes an empty list for floats
        raise TensorError(f"{name} must hold integers, got {array.dtype.name}")
    return array.astype(_INT64, order="C", copy=not array.flags.aligned)


def narrow(array: NDArray[Any], output_dtype: OutputDType) -> NDArray[Any]:
    """A float32 result in the type that the caller asked for. Ids stay as they are."""
    if output_dtype is None:
        return array
    holds_ids = array.dtype.kind == "i"
    if isinstance(output_dtype, Quantization):
        return array if holds_ids else output_dtype.encode(array)
    for name, dtype in FLOAT_TYPES.items():
        if output_dtype in (name, dtype.type) or output_dtype is dtype:
            return array if holds_ids else converted(array, dtype)
    raise TensorError(
        f"output_dtype must be {', '.join(FLOAT_TYPES)} or a Quantization, got {output_dtype!r}"
    )
