"""Tell a file's format from its contents, and open it with that format's reader."""

import importlib
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rnncell.errors import Error, ModelFileError
from rnncell.graphs.saved import is_saved_graph
from rnncell.importers import advice
from rnncell.importers.limits import check_zip
from rnncell.importers.source import Source


class FileFormat(NamedTuple):
    name: str
    module: str  # imported on demand, as its libraries are slow to import
    reader: str = "read"


ONNX_START = b"\x08"  # protobuf's field 1, ir_version
_SAVED_MODEL = "saved_model.pb"  # known by its name, since it begins as an ONNX file does

_SAFETENSORS = FileFormat("safetensors", "tensor_files", "read_safetensors")
_NPZ = FileFormat("npz", "tensor_files", "read_npz")
_PYTORCH = FileFormat("PyTorch", "pytorch.checkpoints")
_ONNX = FileFormat("ONNX", "onnx")
_KERAS = FileFormat("Keras", "keras")

# Formats that are made from one that we read, by their flatbuffer's identifier.
_CONVERTED = {b"TFL3": advice.TFLITE, b"ORTM": advice.ORT_FORMAT}
_EXPORTED_PROGRAM_MEMBERS = ("/archive_format", "serialized_exported_program.json")


def open_source(path: Path) -> Source:
    format = _recognize(path)
    module = importlib.import_module(f"rnncell.importers.{format.module}")
    source: Source = getattr(module, format.reader)(path)
    return source


def format_name(path: Path) -> str:
    if path.name == _SAVED_MODEL or (path.is_dir() and (path / _SAVED_MODEL).exists()):
        raise ModelFileError(advice.SAVED_MODEL)
    return "saved graph" if is_saved_graph(path) else _recognize(path).name


def _recognize(path: Path) -> FileFormat:
    with path.open("rb") as file:
        head = file.read(48)
    if head[4:9] == b"\0\0\0\0{":  # a 64-bit length, then JSON
        return _SAFETENSORS
    if head[4:8] in _CONVERTED:
        raise ModelFileError(_CONVERTED[head[4:8]])
    if head.startswith(b"\x89HDF"):
        return _KERAS
    if head.startswith(b"\x80"):  # a pickle
        return _PYTORCH
    if head.startswith(ONNX_START):
        return _ONNX
    if head.startswith(b"PK"):
        check_zip(path)
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if "config.json" in members:
            return _KERAS
        if any(member.endswith("/constants.pkl") for member in members):
            raise ModelFileError(advice.TORCHSCRIPT)
        if any(member.endswith(_EXPORTED_PROGRAM_MEMBERS) for member in members):
            raise ModelFileError(advice.EXPORTED_PROGRAM)
        if any(member.endswith("/data.pkl") for member in members):
            return _PYTORCH
        if all(member.endswith(".npy") for member in members):
            return _NPZ
    found = f"a file that begins {head!r}" if head else "an empty file"
    raise ModelFileError(f"expected safetensors, npz, PyTorch, ONNX or Keras, got {found}")


@contextmanager
def translating() -> Iterator[None]:
    """A damaged file can make a format's library, or what reads its output, raise anything."""
    try:
        yield
    except Error:
        raise
    except MemoryError:
        raise ModelFileError("reading it needs more memory than this process may have") from None
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise ModelFileError(f"cannot read it: {error.strerror}") from error
        cause = f"{type(error).__name__}: {error!s:.500}"
        raise ModelFileError(f"the file is damaged or malformed ({cause})") from error


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Also names the file in each error."""
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(advice.instead_of_path(path))
    try:
        with translating():
            yield
    except Error as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
