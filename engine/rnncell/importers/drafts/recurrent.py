"""Recurrent weights under PyTorch's, Keras's or the native names, read as drafts of a cell."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.descriptor import GATES
from rnncell.model.tensors import TORCH_NAME, TORCH_STEMS

_NATIVE = ("w", "r", "b", "b_x", "p", "wp")
KERAS = ("kernel", "recurrent_kernel", "bias")
_NAME = re.compile(rf"({'|'.join(TORCH_STEMS + _NATIVE + KERAS)})(?:_l(\d+))?(_reverse)?")
_TORCH_PATH = re.compile(rf"(?:(.*)[./])?({TORCH_NAME.pattern})")
_KIND_OF_GATE_COUNT = {len(gates): kind for kind, gates in GATES.items()}
_KERAS_GATES = {"rnn": "h", "lstm": "ifgo", "gru": "urn"}


def reordered(array: Array, order: str, wanted: Sequence[str]) -> Array:
    """Move the gates on the last axis from one order, a letter for each, to another."""
    blocks = dict(zip(order, np.split(array, len(order), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in wanted], axis=-1)


def find_parts(tensors: Arrays) -> dict[str, Callable[[], Draft]]:
    """PyTorch's recurrent modules by their path, and native weights under the empty name."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        if path := _TORCH_PATH.fullmatch(name):
            parts[path[1] or ""][path[2]] = name
    # An exporter that renames the matrices can leave their biases behind.
    parts = {p: names for p, names in parts.items() if any("weight" in name for name in names)}
    if not parts and {"w", "r"} <= tensors.keys():
        native = [name for name in tensors if (n := _NAME.fullmatch(name)) and n[1] in _NATIVE]
        parts[""] = {name: name for name in native}
    return {part: partial(from_names, names, tensors) for part, names in parts.items()}


def from_names(names: Mapping[str, str], tensors: Arrays) -> Draft:
    """`names` leads from the names of one convention to those of the file's tensors."""
    if unknown := [name for name in names if not _NAME.fullmatch(name)]:
        raise ModelFileError(
            f"{listed(unknown)}: expected PyTorch's names ({', '.join(TORCH_STEMS)}), Keras's "
            f"({', '.join(KERAS)}) or the native ones ({', '.join(_NATIVE)})"
        )
    arrays = {name: tensor(tensors, source) for name, source in names.items()}
    if any(_parse(name)[0] in KERAS for name in names):
        draft = _from_keras(arrays)
    else:
        draft = Draft(infer_fields(arrays), arrays)
        if draft.fields["kind"] == "rnn":
            draft.questions["activation"] = (
                "an RNN's weights do not tell its activation: give the descriptor "
                '{"activation": "tanh"} or {"activation": "relu"}'
            )
    draft.sources = frozenset(names.values())
    return draft


def tensor(tensors: Arrays, name: str) -> Array:
    if name not in tensors:
        raise ModelFileError(f"the file has no tensor {name!r:.200}; it has {listed(tensors, 40)}")
    if tensors[name].dtype.kind in "iub":
        raise ModelFileError(
            f"{name!r} holds {tensors[name].dtype}, not floating-point numbers: import the "
            "model as it was before quantization, and choose a dtype"
        )
    return tensors[name]


def infer_fields(arrays: Arrays) -> Fields:
    """The kind and sizes that PyTorch's or the native names and shapes amount to."""
    places = [_parse(name) for name in arrays]
    first = {
        stem: array
        for (stem, layer, reverse), array in zip(places, arrays.values(), strict=True)
        if not layer and not reverse
    }
    if any(stem in TORCH_STEMS for stem in first):
        w, r = _matrix(first, "weight_ih").T, _matrix(first, "weight_hh").T
        projection = _matrix(first, "weight_hr").T if "weight_hr" in first else None
    else:
        w, r = _matrix(first, "w"), _matrix(first, "r")
        projection = _matrix(first, "wp") if "wp" in first else None
    hidden_size = len(r if projection is None else projection)
    kind = _kind(r, hidden_size)
    return {
        "kind": kind,
        "input_size": len(w),
        "hidden_size": hidden_size,
        "num_layers": 1 + max(layer for _, layer, _ in places),
        "direction": "bidirectional" if any(reverse for *_, reverse in places) else "forward",
        "projection_size": None if projection is None else len(r),
        "peephole": "p" in first,
        "linear_before_reset": kind != "gru" or "w" not in first or "b_x" in first,
    }


def stacked(parts: Sequence[tuple[str, Draft]]) -> Draft:
    """Named parts, bottom first, as the layers of one cell."""
    (bottom_name, bottom), *upper = parts
    if not upper:
        return bottom
    cell = replace(bottom, fields=bottom.fields | {"num_layers": 0}, arrays={})
    for part_name, part in parts:
        for field in sorted({*bottom.fields, *part.fields} - {"input_size", "num_layers"}):
            if (below := bottom.fields.get(field)) != (above := part.fields.get(field)):
                raise ModelFileError(
                    f"{bottom_name!r} and {part_name!r} differ in {field} ({below!r} and "
                    f"{above!r}), and the layers of a cell are alike"
                )
        for name, array in part.arrays.items():
            stem, layer, reverse = _parse(name)
            layer += cell.fields["num_layers"]
            number = f"_l{layer}" if layer or stem in TORCH_STEMS else ""
            cell.arrays[stem + number + reverse] = array
        cell.fields["num_layers"] += part.fields["num_layers"]
        cell.sources |= part.sources
        cell.lacks_biases |= part.lacks_biases
    return cell


def _from_keras(arrays: Arrays) -> Draft:
    first = _matrix(arrays, "recurrent_kernel")
    kind = _kind(first, len(first))
    to_native = partial(reordered, order=_KERAS_GATES[kind], wanted=GATES[kind])
    rest, native = dict(arrays), {}
    for suffix in [name.removeprefix("kernel") for name in arrays if name.startswith("kernel")]:
        w, r = (to_native(_matrix(rest, stem + suffix)) for stem in KERAS[:2])
        del rest["kernel" + suffix], rest["recurrent_kernel" + suffix]
        bias = to_native(rest.pop("bias" + suffix, np.zeros(r.shape[1])).astype(np.float64))
        if kind == "gru" and bias.ndim == 2:  # reset_after: the reset gate scales one bias alone
            shared = 2 * len(r)
            native["b_x" + suffix] = bias[1, shared:]
            bias = np.concatenate([bias[:, :shared].sum(axis=0), bias[0, shared:]])
        native |= {"w" + suffix: w, "r" + suffix: r, "b" + suffix: bias}
    if rest:
        raise ModelFileError(f"{listed(rest)} cannot go with {listed(arrays.keys() - rest)}")
    draft = Draft(infer_fields(native), native, lacks_biases="bias" not in arrays)
    usual = {"activation": "tanh"} | ({} if kind == "rnn" else {"gate_activation": "sigmoid"})
    question = "Keras's weights do not tell the layer's activations: give them in a descriptor. "
    question += f"Since Keras 2.3 the defaults are {usual}".replace("'", '"')
    draft.questions = dict.fromkeys(usual, question)
    if kind == "gru" and draft.lacks_biases:
        draft.questions["linear_before_reset"] = (
            "the weights of a GRU without biases do not tell its reset_after: give it in a "
            "descriptor, as linear_before_reset"
        )
    return draft


def _parse(name: str) -> tuple[str, int, str]:
    """A weight's stem, its layer, and "_reverse" or nothing."""
    match = _NAME.fullmatch(name)
    assert match, name
    return match[1], int(match[2] or 0), match[3] or ""


def _matrix(arrays: Arrays, name: str) -> Array:
    if name not in arrays:
        raise ModelFileError(f"the recurrent weights lack {name!r}; they have {listed(arrays)}")
    if arrays[name].ndim != 2 or not arrays[name].size:
        raise ModelFileError(f"{name!r} must be a matrix, got shape {arrays[name].shape}")
    return arrays[name]


def _kind(r: Array, hidden_size: int) -> str:
    gates, rest = divmod(r.shape[1], hidden_size)
    if rest or gates not in _KIND_OF_GATE_COUNT:
        raise ModelFileError(
            f"the recurrent matrix has {r.shape[1]} outputs for {hidden_size} units; expected "
            "1 (RNN), 3 (GRU) or 4 (LSTM) for each"
        )
    return _KIND_OF_GATE_COUNT[gates]
