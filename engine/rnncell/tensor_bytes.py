"""Float tensors as safetensors in memory. The library would hold the GIL to copy them all."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from rnncell.errors import ModelFileError, TensorError
from rnncell.exchange import FLOAT_TYPES, Floats
from rnncell.joining import joined

_DTYPES: dict[str, Any] = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": FLOAT_TYPES["bfloat16"],
}


def dump_tensors(arrays: Mapping[str, Floats], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes that `safetensors.numpy.save` gives for float32 arrays."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    pieces, end = [], 0
    for name, array in sorted(arrays.items()):
        pieces.append(array.astype("<f4", casting="equiv", copy=False).ravel().data)
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return joined([len(header).to_bytes(8, "little"), header, *pieces])


def parse_tensors(data: bytes) -> dict[str, NDArray[Any]]:
    """Read-only views of `data`, from a header that safetensors has checked."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        if not _lacks_only_data(header := data[:start]):
            safetensors.deserialize(data)  # type: ignore[no-untyped-call]
        entries = json.loads(header[8:])
        entries.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        if start + end != len(data):
            raise ValueError(f"its header describes {start + end} bytes, and it has {len(data)}")
        return {name: _view(name, entry, data, start) for name, entry in entries.items()}
    except TensorError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, RecursionError) as error:
        raise ModelFileError(f"{error!s:.400}") from None


def _lacks_only_data(header: bytes) -> bool:
    """safetensors checks types, shapes and offsets first, and the file's length last."""
    try:
        safetensors.deserialize(header)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        return str(error).endswith(("file not fully covered", "MetadataIncompleteBuffer"))
    return False


def _view(name: str, entry: dict[str, Any], data: bytes, start: int) -> NDArray[Any]:
    if entry["dtype"] not in _DTYPES:
        raise TensorError(f"{name:.200} must hold floats, got {entry['dtype']}")
    offset = start + entry["data_offsets"][0]
    return np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], data, offset)
