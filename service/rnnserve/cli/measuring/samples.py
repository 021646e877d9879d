"""A user's own input, from a file."""

import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
import typer

from rnncell import ModelFileError, Signature
from rnncell.importers.limits import check_zip
from rnnserve.cli.common import fail
from rnnserve.cli.text import printable
from rnnserve.models.arrays import for_engine
from rnnserve.wire import encodings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import WithInput


def read(path: Path, names: Collection[str]) -> dict[str, Any]:
    """A cell's inputs, which have these names. Tensors of other names are left out."""
    with _reading(path) as found:
        inputs = encodings.validate(WithInput, _known(found, names, "x")).tensors()
    return {name: for_engine(tensor) for name, tensor in inputs.items()}


def read_for_graph(path: Path, signature: Signature) -> dict[str, Any]:
    """By the graph's names. `x` stands for its main input, unless the graph has that name too."""
    main = signature.main_input
    with _reading(path) as found:
        if main not in found and ("x" not in signature.inputs or len(found) == 1):
            found = {main if name == "x" else name: tensor for name, tensor in found.items()}
        return _known(found, signature.inputs, main)


@contextmanager
def _reading(path: Path) -> Iterator[Mapping[str, Any]]:
    """The file's tensors. A fault in them ends the command."""
    try:
        with path.open("rb") as file:
            yield _tensors(path, file)
    except (ValueError, EOFError, Problem, ModelFileError, zipfile.BadZipFile, zlib.error) as error:
        fail(f"{path}: {error}")
    except safetensors.SafetensorError as error:
        fail(f"{path}: not a safetensors file: {error}")


def _known(found: Mapping[str, Any], names: Collection[str], main: str) -> dict[str, Any]:
    if main not in found:
        raise ValueError(f"it holds no tensor named {main:.200}, only {list(found)!r:.200}")
    others = [name for name in found if name not in names]
    if others:  # or a misspelt `lengths` would change the figures unnoticed
        typer.echo(printable(f"Left out, since forward takes no such input: {others!r:.200}"))
    return {name: found[name] for name in names if name in found}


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
