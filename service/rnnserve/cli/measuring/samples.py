"""A user's own input, from a file."""

import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
import typer

from rnncell import ModelFileError
from rnncell.importers.limits import check_zip
from rnnserve.cli.common import fail
from rnnserve.cli.text import printable
from rnnserve.models.arrays import for_engine
from rnnserve.wire import encodings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import WithInput


def read(path: Path, names: Collection[str]) -> dict[str, Any]:
    """A model's inputs, which have these names. Tensors of other names are left out."""
    try:
        with path.open("rb") as file:
            found = _tensors(path, file)
            if "x" not in found:
                raise ValueError(f"it holds no tensor named x, only {list(found)!r:.200}")
            known = {name: found[name] for name in names if name in found}
            others = [name for name in found if name not in known]
        inputs = encodings.validate(WithInput, known).tensors()
    except (ValueError, EOFError, Problem, ModelFileError, zipfile.BadZipFile, zlib.error) as error:
        fail(f"{path}: {error}")
    except safetensors.SafetensorError as error:
        fail(f"{path}: not a safetensors file: {error}")
    if others:  # or a misspelt `lengths` would change the figures unnoticed
        typer.echo(printable(f"Left out, since forward takes no such input: {others!r:.200}"))
    return {name: for_engine(tensor) for name, tensor in inputs.items()}


def _tensors(path: Path, file: BinaryIO) -> Mapping[str, Any]:
    match path.suffix.lower():
        case ".npy" | ".npz":
            if zipfile.is_zipfile(path):
                check_zip(path)
            found = np.load(file, allow_pickle=False)
            return {"x": found} if isinstance(found, np.ndarray) else found
        case ".safetensors":
            try:
                return safetensors.numpy.load_file(path)  # `load` knows no bfloat16
            except (TypeError, AttributeError) as error:
                raise ValueError(f"it holds a number type that numpy lacks: {error}") from None
        case ".json":
            message = encodings.JSON.decode(file.read())
            return message if isinstance(message, dict) else {"x": message}
    raise ValueError("a sample must be a .npy, .npz, .safetensors or .json file")
