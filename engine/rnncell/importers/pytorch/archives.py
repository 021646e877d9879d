"""The two containers that `torch.save` writes, and the tensors in them.

Both hold one pickle, in which a tensor is a view of a storage, and the bytes of each storage.
Since PyTorch 1.6 the container is a zip file. Before, the parts simply followed each other.
"""

import io
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.pytorch.pickles import Pickled, read_pickle
from rnncell.importers.source import Array

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # the first pickle of the earlier container

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
_REBUILD = "torch._utils._rebuild_"
_DENSE = {f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3"}
_WRAPPERS = (f"{_REBUILD}parameter", f"{_REBUILD}device_tensor")  # the tensor is their argument


class Archive(NamedTuple):
    contents: Any  # what was saved, with a `Pickled` for each object
    names: set[str]  # the classes and functions that the pickle names
    storages: dict[str, bytes]  # by their keys


def read_archive(path: Path) -> Archive:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    return _read_zip(path) if is_zip else _read_sequence(path)


def _read_zip(path: Path) -> Archive:
    with zipfile.ZipFile(path) as archive:
        members = {}
        for member in archive.infolist():
            if member.CRC == 0:  # torch.save can leave checksums out, and zipfile then skips them
                del member.CRC
            members[member.filename.partition("/")[2]] = archive.read(member)
    if members.get("byteorder", b"little") != b"little":
        raise ModelFileError("it was saved on a big-endian machine: load and save it on this one")
    contents, names, _ = read_pickle(io.BytesIO(members["data.pkl"]))
    storages = {name.removeprefix("data/"): data for name, data in members.items()}
    return Archive(contents, names, storages)


def _read_sequence(path: Path) -> Archive:
    file = io.BytesIO(path.read_bytes())
    if read_pickle(file).value != _MAGIC_NUMBER:
        raise ModelFileError("this is a pickle that torch.save did not write")
    read_pickle(file)  # the container's version
    read_pickle(file)  # facts about the machine; the storages are little-endian on any
    contents, names, references = read_pickle(file)
    keys = read_pickle(file).value
    item_sizes = {key: _storage_dtype(kind).itemsize for _, kind, key, *_ in references}
    storages = {}
    for key in keys:
        count = int.from_bytes(file.read(8), "little")
        storages[key] = file.read(count * item_sizes[key])
    return Archive(contents, names, storages)


def _storage_dtype(kind: type[Pickled]) -> np.dtype[Any]:
    """A storage of another kind is counted in bytes."""
    return _dtype(_STORAGE_DTYPES.get(kind.name.rpartition(".")[2], "uint8"))


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def as_tensor(value: object) -> Pickled | None:
    """The record that builds a tensor, without a `Parameter` or a subclass around it."""
    if not isinstance(value, Pickled):
        return None
    if value.name.startswith(_WRAPPERS):
        return as_tensor(value.arguments[0])
    if value.name == "torch._tensor._rebuild_from_type_v2":
        rebuild, _, arguments, _ = value.arguments
        return as_tensor(rebuild(*arguments))
    return value if value.name.startswith(_REBUILD) else None


def view_of(tensor: Pickled, storages: dict[str, bytes]) -> Array | None:
    """None if the tensor is not a plain array of numbers, as when it is sparse."""
    if tensor.name not in _DENSE:
        return None
    reference, offset, shape, strides, *rest = tensor.arguments
    _, kind, key, _, _, *slice_of_storage = reference
    if any(slice_of_storage):  # early versions could save a storage as a slice of another
        _, start, _ = slice_of_storage[0]
        offset += start
    if not all(type(number) is int for number in (offset, *shape, *strides)):
        raise ModelFileError("the file is damaged: a tensor's sizes are not integers")
    dtype = _storage_dtype(kind)
    if tensor.name.endswith("v3"):  # for the newer types, which have no storage of their own
        try:
            dtype = _dtype(rest[2].name.removeprefix("torch."))
        except TypeError:
            return None
    is_lazily_negated = rest and isinstance(rest[-1], dict) and any(rest[-1].values())
    if is_lazily_negated or dtype.hasobject:
        return None
    if 0 in shape:
        return np.empty(shape, dtype)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (last + 1) * dtype.itemsize > len(storages[key]):
        raise ModelFileError("the file is damaged: a tensor reaches outside its storage")
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, storages[key], offset * dtype.itemsize, byte_strides)


def numpy_floats(value: Pickled) -> Array | None:
    """The values, if this is a numpy array of floating-point numbers."""
    if not value.name.endswith("multiarray._reconstruct"):
        return None
    _, shape, dtype, is_fortran, data = value.state
    if dtype.arguments[0] not in ("f2", "f4", "f8"):
        return None
    if isinstance(data, Pickled):  # protocol 2 spells bytes as a call that encodes text
        data = data.arguments[0] if data.arguments else b""
    if isinstance(data, str):
        data = data.encode("latin1")
    byte_order = dtype.state[1]
    flat = np.frombuffer(data, np.dtype(dtype.arguments[0]).newbyteorder(byte_order))
    return flat.reshape(shape, order="F" if is_fortran else "C")
