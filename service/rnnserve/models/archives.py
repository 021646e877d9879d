"""Named tensors as a file: safetensors or npz."""

import io
import math
import zipfile
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from rnncell import ModelFileError
from rnncell.model.weights import safetensors_file
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array

Format = Literal["safetensors", "npz"]


def is_binary(data: bytes) -> bool:
    """Both formats have a zero among their first bytes, and JSON never has one."""
    return b"\0" in data[:8]


def read(data: bytes, max_bytes: int) -> dict[str, Array]:
    """`max_bytes` bounds what a compressed file may grow to."""
    if data.startswith(b"PK\x03\x04"):
        return _read_npz(data, max_bytes)
    try:
        return safetensors_file.read_tensors(data)
    except ModelFileError as error:
        hint = "" if is_binary(data) else "; JSON goes with Content-Type: application/json"
        raise Problem("invalid_file", f"expected safetensors or npz: {error}{hint}") from None


def write(arrays: Mapping[str, Any], format: Format) -> bytes:
    if format == "safetensors":
        return safetensors_file.write(arrays, metadata={})
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def _read_npz(data: bytes, max_bytes: int) -> dict[str, Array]:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as archive:
            _check_size(archive.zip.infolist(), max_bytes)
            for entry in archive.zip.infolist():
                _check_header(archive.zip, entry)
            return dict(archive)
    except Problem:
        raise
    except Exception as error:  # zipfile and numpy raise a dozen kinds for a damaged file
        raise Problem("invalid_file", f"the npz file cannot be read: {error!s:.400}") from None


def _check_size(entries: list[zipfile.ZipInfo], max_bytes: int) -> None:
    # These are all that numpy writes. zipfile inflates the others without any bound.
    if {entry.compress_type for entry in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise Problem("invalid_file", "an npz file must be plain or compressed by deflate")
    size = sum(entry.file_size for entry in entries)
    if size > max_bytes:
        detail = f"the npz file holds {size} bytes; the limit is {max_bytes}"
        raise Problem("body_too_large", detail)


def _check_header(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """An array must fill its entry exactly.

    numpy allocates what the header declares, and zipfile checks an entry's CRC only at its end.
    """
    with archive.open(entry) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        held = entry.file_size - file.tell()
    declared = math.prod(shape) * dtype.itemsize
    if declared != held and not dtype.hasobject:  # numpy refuses objects, and says why
        raise ValueError(f"{entry.filename!r:.200} declares {declared} bytes, but holds {held}")
