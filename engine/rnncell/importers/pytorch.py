"""PyTorch checkpoints: tensors in nested dictionaries, read without running the file's code."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.modules import find_parts
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.source import Array, Source

_REMEDY = "Save model.state_dict() alone, or export the model to ONNX"
# A single number beside a state dict is skipped only under such a name: a mean is the model's.
_TRAINING_RECORD = re.compile(
    r"loss|epoch|step|iter|acc|score|metric|best|callback|(\b|_)lr\b", re.IGNORECASE
)
_BYTES_PER_ITEM = 64  # a pickle can refer to one list many times over, so each visit is charged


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
    tensors = dict(_tensors(checkpoint, (), SizeBudget(path.stat().st_size)))
    return Source("PyTorch", tensors, find_parts(tensors))


def _tensors(
    value: object, path: tuple[str, ...], budget: SizeBudget
) -> Iterator[tuple[str, Array]]:
    """The tensors at any depth, by dotted path, less what only training needs."""
    name = ".".join(path)
    budget.spend(_BYTES_PER_ITEM + len(name), "its nested lists and dictionaries")
    if isinstance(value, torch.Tensor):
        # An expanded tensor is far larger than its storage.
        budget.spend(tensor_bytes(value.shape, value.element_size()), f"{name!r:.200}")
        exact = value.float() if value.dtype == torch.bfloat16 else value
        yield name, exact.detach().numpy()
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _tensors(item, (*path, str(index)), budget)
    elif isinstance(value, Mapping) and "param_groups" not in value:  # an optimizer's state
        wraps_state_dict = any(isinstance(item, Mapping) for item in value.values())
        for key, item in value.items():
            is_record = wraps_state_dict and _is_training_record(f"{name}.{key}", item)
            if not is_record:
                yield from _tensors(item, (*path, str(key)), budget)


def _is_training_record(name: str, value: object) -> bool:
    is_number = isinstance(value, torch.Tensor) and value.ndim == 0
    return is_number and bool(_TRAINING_RECORD.search(name))
