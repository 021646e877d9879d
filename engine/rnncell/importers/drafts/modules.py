"""Finds the recurrent modules among tensors that are named as in a PyTorch state dict."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from rnncell.errors import ModelFileError, listed
from rnncell.importers.drafts.recurrent import NATIVE_STEMS, WEIGHT_NAME, from_names
from rnncell.importers.source import Arrays, Draft
from rnncell.model.tensors import TORCH_NAME

_MODULE = r"(?:(?P<module>.*)[./])?"
_PLAIN = re.compile(rf"{_MODULE}(?P<weight>{TORCH_NAME.pattern})")
# What PyTorch stores in place of a weight that it computes at each call, and what undoes that.
_REPARAMETRIZED = {
    re.compile(rf"{_MODULE}{TORCH_NAME.pattern}_[gu]"): (
        "remove_weight_norm(module, name) or remove_spectral_norm(module, name)"
    ),
    re.compile(rf"{_MODULE}{TORCH_NAME.pattern}_mask"): "prune.remove(module, name)",
    re.compile(rf"{_MODULE}parametrizations\.{TORCH_NAME.pattern}\..+"): (
        "parametrize.remove_parametrizations(module, name)"
    ),
}
_STORED_FORM = re.compile(rf"{_MODULE}{TORCH_NAME.pattern}_(orig|v)")  # these come with the above


def find_parts(tensors: Arrays) -> dict[str, Callable[[], Draft]]:
    """PyTorch's recurrent modules by their path, and native weights under the empty name."""
    weights: dict[str, dict[str, str]] = defaultdict(dict)  # module -> PyTorch's name -> the file's
    computed: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        if match := _PLAIN.fullmatch(name):
            weights[match["module"] or ""][match["weight"]] = name
        for pattern in (*_REPARAMETRIZED, _STORED_FORM):
            if match := pattern.fullmatch(name):
                computed[match["module"] or ""].append(name)

    parts: dict[str, Callable[[], Draft]] = {}
    for module, names in weights.items():
        # An exporter that renames the matrices can leave their biases behind.
        if any(name.startswith("weight") for name in names):
            parts[module] = partial(_module_draft, module, names, tensors)
    for module, stored in computed.items():
        parts[module] = partial(_refuse_reparametrized, stored)
    if not parts and {"w", "r"} <= tensors.keys():
        native = {name: name for name in tensors if _is_native(name)}
        parts[""] = partial(from_names, native, tensors)
    return parts


def _module_draft(module: str, names: dict[str, str], tensors: Arrays) -> Draft:
    draft = from_names(names, tensors)
    inside = (f"{module}.", f"{module}/")
    draft.module_tensors = frozenset(name for name in tensors if name.startswith(inside))
    return draft


def _refuse_reparametrized(names: list[str]) -> Draft:
    message = (
        f"{listed(names)} stand for weights that PyTorch computes at each call, as after pruning "
        "or weight normalization. Make them plain before saving"
    )
    for pattern, remedy in _REPARAMETRIZED.items():
        if any(pattern.fullmatch(name) for name in names):
            message += f", with torch.nn.utils.{remedy}"
    raise ModelFileError(message)


def _is_native(name: str) -> bool:
    match = WEIGHT_NAME.fullmatch(name)
    return match is not None and match[1] in NATIVE_STEMS
