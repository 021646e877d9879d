"""Recurrent weights under PyTorch's, Keras's or the native names, read as drafts of a cell."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.descriptor import GATES
from rnncell.model.tensors import TORCH_STEMS
from rnncell.model.weights.gates import KERAS_GATES, merge_biases, reorder_gates

NATIVE_STEMS = ("w", "r", "b", "b_x", "p", "wp")
KERAS_STEMS = ("kernel", "recurrent_kernel", "bias")
WEIGHT_NAME = re.compile(
    rf"({'|'.join(TORCH_STEMS + NATIVE_STEMS + KERAS_STEMS)})(?:_l(\d+))?(_reverse)?"
)
_KIND_OF_GATE_COUNT = {len(gates): kind for kind, gates in GATES.items()}


class _ParsedName(NamedTuple):
    stem: str
    layer: int
    reverse: str  # "_reverse" or nothing


def from_names(names: Mapping[str, str], tensors: Arrays) -> Draft:
    """`names` leads from the names of one convention to those of the file's tensors."""
    unknown = [name for name in names if not WEIGHT_NAME.fullmatch(name)]
    if unknown:
        raise ModelFileError(
            f"{listed(unknown)}: expected PyTorch's names ({', '.join(TORCH_STEMS)}), Keras's "
            f"({', '.join(KERAS_STEMS)}) or the native ones ({', '.join(NATIVE_STEMS)})"
        )
    arrays = {name: tensor(tensors, source) for name, source in names.items()}
    if any(_parse(name).stem in KERAS_STEMS for name in names):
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
    names = {name: _parse(name) for name in arrays}
    first = {  # the bottom layer's forward weights
        parsed.stem: arrays[name]
        for name, parsed in names.items()
        if parsed.layer == 0 and not parsed.reverse
    }
    if any(stem in TORCH_STEMS for stem in first):
        w = _matrix(first, "weight_ih").T
        r = _matrix(first, "weight_hh").T
        projection = _matrix(first, "weight_hr").T if "weight_hr" in first else None
    else:
        w = _matrix(first, "w")
        r = _matrix(first, "r")
        projection = _matrix(first, "wp") if "wp" in first else None
    hidden_size = len(r if projection is None else projection)
    kind = _kind(r, hidden_size)
    is_bidirectional = any(parsed.reverse for parsed in names.values())
    resets_first = kind == "gru" and "w" in first and "b_x" not in first
    return {
        "kind": kind,
        "input_size": len(w),
        "hidden_size": hidden_size,
        "num_layers": 1 + max(parsed.layer for parsed in names.values()),
        "direction": "bidirectional" if is_bidirectional else "forward",
        "projection_size": None if projection is None else len(r),
        "peephole": "p" in first,
        "linear_before_reset": not resets_first,
    }


def stacked(parts: Sequence[tuple[str, Draft]]) -> Draft:
    """Named parts, bottom first, as the layers of one cell."""
    bottom_name, bottom = parts[0]
    if len(parts) == 1:
        return bottom
    cell = replace(bottom, fields=bottom.fields | {"num_layers": 0}, arrays={})
    for part_name, part in parts:
        for field in sorted({*bottom.fields, *part.fields} - {"input_size", "num_layers"}):
            below = bottom.fields.get(field)
            above = part.fields.get(field)
            if below != above:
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
    suffixes = [name.removeprefix("kernel") for name in arrays if name.startswith("kernel")]
    taken = {stem + suffix for stem in KERAS_STEMS for suffix in suffixes}
    native: Arrays = {}
    for suffix in suffixes:
        for stem, array in _keras_direction(arrays, suffix, kind).items():
            native[stem + suffix] = array
    rest = [name for name in arrays if name not in taken]
    if rest:
        raise ModelFileError(f"{listed(rest)} cannot go with {listed(arrays.keys() & taken)}")
    draft = Draft(infer_fields(native), native, lacks_biases="bias" not in arrays)
    draft.questions = _keras_questions(kind, draft.lacks_biases)
    return draft


def _keras_direction(arrays: Arrays, suffix: str, kind: str) -> Arrays:
    """The native tensors of one layer in one direction."""

    def in_native_order(array: Array) -> Array:
        return reorder_gates(array, KERAS_GATES[kind], GATES[kind])

    w = in_native_order(_matrix(arrays, "kernel" + suffix))
    r = in_native_order(_matrix(arrays, "recurrent_kernel" + suffix))
    bias = arrays.get("bias" + suffix, np.zeros(r.shape[1]))
    bias = in_native_order(bias.astype(np.float64))
    if kind == "gru" and bias.ndim == 2:  # reset_after: an input bias and a recurrent one
        input_bias, recurrent_bias = bias
        return {"w": w, "r": r} | merge_biases(input_bias, recurrent_bias, linear_before_reset=True)
    return {"w": w, "r": r, "b": bias}


def _keras_questions(kind: str, lacks_biases: bool) -> dict[str, str]:
    defaults = {"activation": "tanh"}
    if kind != "rnn":
        defaults["gate_activation"] = "sigmoid"
    questions = dict.fromkeys(
        defaults,
        "Keras's weights do not tell the layer's activations: give them in a descriptor. "
        f"Since Keras 2.3 the defaults are {json.dumps(defaults)}",
    )
    if kind == "gru" and lacks_biases:
        questions["linear_before_reset"] = (
            "the weights of a GRU without biases do not tell its reset_after: give it in a "
            "descriptor, as linear_before_reset"
        )
    return questions


def _parse(name: str) -> _ParsedName:
    match = WEIGHT_NAME.fullmatch(name)
    assert match, name
    return _ParsedName(match[1], int(match[2] or 0), match[3] or "")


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
