"""PyTorch checkpoints: the tensors in nested dictionaries, less what only training needs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.modules import find_parts
from rnncell.importers.limits import SizeBudget, tensor_bytes
from rnncell.importers.pytorch.archives import as_tensor, numpy_floats, read_archive, view_of
from rnncell.importers.pytorch.pickles import Pickled
from rnncell.importers.source import Array, Source

# A single number beside a state dict is skipped only under such a name: a mean is the model's.
_TRAINING_RECORD = re.compile(
    r"loss|epoch|step|iter|acc|score|metric|best|callback|perplexity"
    r"|(\b|_)(lr|ppl|f1|auc|mae|mape|r?mse|bleu|wer|cer)\b",
    re.IGNORECASE,
)
# What scales a model's data, by its class or by its key.
_SCALER_CLASS = re.compile(r"Scaler|Normali[sz]|^sklearn\..*(Transformer|Pipeline|PCA)")
_SCALER_KEY = re.compile(r"scaler|(\b|_)(mean|std)$", re.IGNORECASE)
_LAYER_TENSOR = re.compile(r"\b(weight|bias)(\b|_)")
_BYTES_PER_ITEM = 64  # a pickle can refer to one list many times over, so each visit is charged
_QUANTIZED = {"torch._utils._rebuild_qtensor", "torch.ScriptObject"}
# Stands for a tensor that cannot be read, so that it is not left out unnoticed.
_UNREADABLE = np.empty((), object)

Keys = tuple[str, ...]


def read(path: Path) -> Source:
    archive = read_archive(path)
    if archive.names & _QUANTIZED:
        raise ModelFileError(
            "its weights are quantized, in PyTorch's own packing. Take the module from before "
            "quantization, which the dtype int8 quantizes here"
        )
    if _module_state(archive.contents):
        raise ModelFileError(
            f"this is a whole pickled module ({archive.contents.name:.200}) and not a "
            "state_dict, and its code is not run. If you trust it, "
            "`module = torch.load(path, weights_only=False)` builds it"
        )
    finder = _TensorFinder(archive.storages, SizeBudget(path.stat().st_size))
    tensors = dict(finder.find(archive.contents, ()))
    return Source("PyTorch", tensors, find_parts(tensors))


class _TensorFinder:
    def __init__(self, storages: dict[str, bytes], budget: SizeBudget) -> None:
        self._storages = storages
        self._budget = budget

    def find(
        self, value: object, keys: Keys, is_beside_weights: bool = False
    ) -> Iterator[tuple[str, Array]]:
        """The tensors at any depth, by dotted path."""
        name = ".".join(keys)
        self._budget.spend(_BYTES_PER_ITEM + len(name), "its nested lists and dictionaries")
        array = self._array(value, name)
        if array is None and _is_scaler(value, name):
            yield name, _UNREADABLE
        elif array is None:
            members = _members(value, keys)
            wraps_state_dict = any(_entries(member) is not None for member in members.values())
            for key, member in members.items():
                yield from self.find(member, (*keys, key), wraps_state_dict)
        elif not (is_beside_weights and _is_for_training(name, array)):
            # An expanded tensor is far larger than its storage.
            self._budget.spend(tensor_bytes(array.shape, array.itemsize), f"{name!r:.200}")
            is_narrow_float = "float" in array.dtype.name and array.dtype.type.__module__ != "numpy"
            yield name, array.astype(np.float32) if is_narrow_float else array

    def _array(self, value: object, name: str) -> Array | None:
        tensor = as_tensor(value)
        if tensor is not None:
            view = view_of(tensor, self._storages)
            return _UNREADABLE if view is None else view
        if isinstance(value, Pickled) and not _TRAINING_RECORD.search(name):
            return numpy_floats(value)
        return None


def _is_scaler(value: object, name: str) -> bool:
    """Whether it is an object without which the model would take or give other numbers."""
    if not isinstance(value, Pickled) or _entries(value) is not None or _module_state(value):
        return False
    if _TRAINING_RECORD.search(name.rpartition(".")[2]) or value.name.endswith("GradScaler"):
        return False
    return bool(_SCALER_CLASS.search(value.name) or _SCALER_KEY.search(name))


def _is_for_training(name: str, array: Array) -> bool:
    if array is _UNREADABLE or array.dtype.name.startswith("float8"):
        return not _LAYER_TENSOR.search(name)
    return array.ndim == 0 and bool(_TRAINING_RECORD.search(name))


def _members(value: object, keys: Keys) -> dict[str, object]:
    """What a container holds. Any other object is skipped."""
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    state = _module_state(value)
    if state:
        assert isinstance(value, Pickled)
        # Lightning keeps the modules among its hyperparameters in the state dict too.
        if value.name.endswith("Loss") or "hyper_parameters" in keys:
            return {}
        entries: dict[Any, object] = {}
        for group in ("_parameters", "_buffers", "_modules"):
            entries |= _entries(state.get(group)) or {}
    else:
        entries = _entries(value) or {}
    if "param_groups" in entries:  # an optimizer's state
        return {}
    return {str(key): item for key, item in entries.items()}


def _entries(value: object) -> dict[Any, object] | None:
    """Those of a dictionary of any class."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Pickled):
        return None
    if value.name == "collections.OrderedDict":  # Python 2 pickles its entries as an argument
        return dict(value.arguments[0]) if value.arguments else value.entries
    return value.entries or None


def _module_state(value: object) -> dict[str, Any] | None:
    """The attributes of a pickled `torch.nn.Module`."""
    state = value.state if isinstance(value, Pickled) else None
    return state if isinstance(state, dict) and "_parameters" in state else None
