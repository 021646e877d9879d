"""Float tensors in the safetensors format, without holding the GIL while they are copied.

The format's own library holds it throughout, which stalls a server for the length of an upload.
A file is the length of its header in eight bytes, that header in JSON, and the tensors' bytes.
"""

import io
import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rnncell.errors import ModelFileError, TensorError

_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # the format's own limit, in bytes
_PIECE = 2**20  # bytes that are copied at a time, after which another thread may run
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def read_metadata(file: BinaryIO) -> dict[str, Any]:
    """Empty if there is none, or if this is no safetensors file."""
    try:
        return dict(_read_header(file)[_METADATA])
    except ModelFileError, KeyError, TypeError, ValueError:
        return {}


def read_tensors(data: bytes) -> dict[str, NDArray[Any]]:
    """Views of `data`."""
    file = io.BytesIO(data)
    header = _read_header(file)
    header.pop(_METADATA, None)
    body = memoryview(data)[file.tell() :]
    arrays = {}
    end = 0
    try:
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise TensorError(f"{name:.200} must hold floats, got {entry['dtype']!s:.20}")
            dtype = np.dtype(_DTYPES[entry["dtype"]])
            start = end
            end += math.prod(map(int, entry["shape"][:64])) * dtype.itemsize
            if entry["data_offsets"] != [start, end] or end > len(body):
                raise ValueError(f"the bytes of {name!r:.200} are not where its header says")
            arrays[name] = np.ndarray(entry["shape"], dtype, body[start:end])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ModelFileError(f"it is cut short or malformed: {error!s:.400}") from None
    if end != len(body):
        raise ModelFileError(f"{len(body) - end} bytes follow its last tensor")
    return arrays


def write(arrays: Mapping[str, NDArray[np.float32]], metadata: Mapping[str, str]) -> bytes:
    """The arrays must be C-contiguous."""
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    pieces = []
    end = 0
    for name, array in sorted(arrays.items()):
        start = end
        end += array.nbytes
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [start, end]}
        flat = array.reshape(-1).view(np.uint8)
        pieces += [flat[at : at + _PIECE].tobytes() for at in range(0, len(flat), _PIECE)]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # which aligns the tensors
    return b"".join([len(text).to_bytes(8, "little"), text, *pieces])  # this releases the GIL


def _read_header(file: BinaryIO) -> dict[str, Any]:
    size = int.from_bytes(file.read(8), "little")
    if size > _MAX_HEADER:
        raise ModelFileError("it does not begin with the length of a header")
    try:
        header = json.loads(file.read(size))
    except ValueError, RecursionError:
        header = None
    if not isinstance(header, dict):
        raise ModelFileError("its header is cut short, or is no JSON object")
    return header
