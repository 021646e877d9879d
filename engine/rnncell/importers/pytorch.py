"""PyTorch checkpoints: tensors in nested dictionaries, read without running the file's code."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.recurrent import find_parts
from rnncell.importers.source import Array, Source

_REMEDY = "Save model.state_dict() alone, or export the model to ONNX"


def read(path: Path) -> Source:
    try:
        with path.open("rb") as file:  # given a path, torch would go by its suffix
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        holds = named[1] if named else "more than tensors and plain values, or is damaged"
        raise ModelFileError(
            f"the checkpoint holds {holds}, and loading such objects could run any code. {_REMEDY}"
        ) from None
    except RuntimeError as error:
        if "TorchScript" in str(error):
            raise ModelFileError(f"this is a TorchScript program. {_REMEDY}") from None
        raise
    tensors = dict(_tensors(checkpoint, ()))
    return Source("PyTorch", tensors, find_parts(tensors))


def _tensors(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, Array]]:
    """The tensors at any depth, by dotted path, less what only training needs."""
    if isinstance(value, torch.Tensor):
        exact = value.float() if value.dtype == torch.bfloat16 else value
        yield ".".join(path), exact.detach().numpy()
    elif isinstance(value, list | tuple):
        yield from _tensors(dict(enumerate(value)), path)
    elif isinstance(value, Mapping) and "param_groups" not in value:  # an optimizer's state
        wraps_state_dict = any(isinstance(item, Mapping) for item in value.values())
        for key, item in value.items():
            is_statistic = wraps_state_dict and isinstance(item, torch.Tensor) and not item.ndim
            if not is_statistic:  # such as the loss
                yield from _tensors(item, (*path, str(key)))
