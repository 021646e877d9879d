"""A user's own input, from a file."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from rnnserve.arrays import for_engine
from rnnserve.cli.common import fail
from rnnserve.problems import Problem
from rnnserve.wire import encodings
from rnnserve.wire.requests import Inputs


def read(path: Path) -> dict[str, Any]:
    """Keyword arguments for `Cell.forward`. Tensors of other names are left out."""
    try:
        found = _tensors(path)
        if "x" not in found:
            raise ValueError(f"it holds no tensor named x, only {list(found)!r:.200}")
        known = {name: found[name] for name in Inputs.model_fields if name in found}
        inputs = encodings.validate(Inputs, known)
    except (ValueError, EOFError, Problem, zipfile.BadZipFile, zlib.error) as error:
        fail(f"{path}: {error}")
    except safetensors.SafetensorError as error:
        fail(f"{path}: not a safetensors file: {error}")
    return {name: for_engine(tensor) for name, tensor in inputs if tensor is not None}


def _tensors(path: Path) -> dict[str, Any]:
    match path.suffix.lower():
        case ".npy" | ".npz":
            found = np.load(path, allow_pickle=False)
            return {"x": found} if isinstance(found, np.ndarray) else dict(found)
        case ".safetensors":
            return safetensors.numpy.load(path.read_bytes())
        case ".json":
            message = encodings.JSON.decode(path.read_bytes())
            return message if isinstance(message, dict) else {"x": message}
    raise ValueError("a sample must be a .npy, .npz, .safetensors or .json file")
