"""The bytes that `push` sends."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rnnserve.client.errors import Invalid


def model_bytes(model: Any) -> bytes:
    if isinstance(model, str | os.PathLike):
        return Path(model).read_bytes()
    if isinstance(model, bytes):
        return model
    if not hasattr(model, "to_bytes"):
        raise Invalid(
            f"push takes a Cell, a Graph, or a file's bytes or path, got a {type(model).__name__}. "
            "A PyTorch module needs an example of its input: push(name, module, example=x)"
        )
    return bytes(model.to_bytes())


def module_bytes(
    module: object, example: object, descriptor: Mapping[str, Any] | None, graph: bool
) -> bytes:
    try:
        import rnncell
    except ModuleNotFoundError as error:
        raise ImportError(
            "pushing a module needs the whole of rnnserve: run `pip install .` in a clone, or "
            "`pip install git+URL` with the URL of its repository"
        ) from error
    return rnncell.from_torch(module, example, descriptor, graph=graph).to_bytes()
