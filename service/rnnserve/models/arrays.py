"""Between a message's tensors and the engine's arrays. Only finite numbers pass, either way."""

from typing import Any

import numpy as np

import rnncell
from rnnserve.wire.encodings import Encoding
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OutputCodes, OutputDType
from rnnserve.wire.tensors import Array, Quantized

_FLOAT32 = np.dtype(np.float32)
_BYTES_TO_NARROW = 12  # one value, which is scaled, rounded and clipped in arrays of their own


def for_engine(tensor: Array | Quantized) -> Array | rnncell.Quantized:
    if isinstance(tensor, Quantized):
        return rnncell.Quantized(tensor.values, tensor.scale, tensor.shift)
    return tensor


def is_finite(array: Array) -> bool:
    if array.dtype is _FLOAT32 and is_modest(array):  # which takes one pass, and no memory
        return True
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)  # `all` takes longer to start


def is_modest(array: Array) -> bool:
    """A quick test that all its numbers fit every type, float16 too. False proves nothing."""
    return float(np.vdot(array, array)) < 60_000**2


def floats(name: str, tensor: Array | Quantized) -> Array:
    return rnncell.as_float32(name, for_engine(tensor))


def finite_floats(name: str, tensor: Array | Quantized) -> Array:
    array = floats(name, tensor)
    if not is_finite(array):
        raise not_finite(name)
    return array


def as_input(name: str, tensor: Array | Quantized, dtype: str) -> Array | rnncell.Quantized:
    """For an input of this type. The engine converts integers, and refuses what does not fit."""
    if dtype == "float32":
        return finite_floats(name, tensor)
    if not dtype.startswith("float"):
        is_aligned = isinstance(tensor, Quantized) or tensor.flags.aligned
        return for_engine(tensor if is_aligned else np.array(tensor))
    array = floats(name, tensor) if isinstance(tensor, Quantized) else tensor
    if array.dtype.kind == "b":
        raise Problem("invalid_tensor", f"{name} must hold real numbers, got bool")
    with np.errstate(over="ignore"):
        array = array.astype(dtype)
    if not is_finite(array):
        raise not_finite(name, dtype)
    return array


def not_finite(name: str, dtype: str = "float32") -> Problem:
    return Problem("invalid_tensor", f"{name} holds NaN, infinity or a value beyond {dtype}")


def finite_result(name: str, array: Array) -> Array:
    if not is_finite(array):
        raise overflowed(name)
    return array


def overflowed(name: str) -> Problem:
    return Problem("result_not_finite", f"{name} overflowed: it holds infinity or NaN")


def reply_bytes(values: int, encoding: Encoding, dtype: OutputDType = None) -> int:
    """The memory that turning this many results into a reply may take."""
    narrowing = 0 if dtype is None else _BYTES_TO_NARROW
    return values * (encoding.bytes_per_value + narrowing)


def narrowed(array: Array, dtype: OutputDType) -> Any:
    """A result in the type that the caller asked for. Integers and booleans stay as they are."""
    if dtype is None or array.dtype.kind != "f":
        return array
    if not isinstance(dtype, OutputCodes):
        return rnncell.narrow(array, dtype)
    quantization = rnncell.Quantization(dtype.dtype, dtype.scale, dtype.shift)
    codes = quantization.encode(floats("the result", array).reshape(-1)).reshape(array.shape)
    return Quantized(codes, dtype.scale, dtype.shift)
