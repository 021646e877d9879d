"""From what a file holds and what the user asked for, to a descriptor and named arrays."""

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from rnncell.errors import DescriptorError, ModelFileError, listed
from rnncell.importers.drafts import recurrent
from rnncell.importers.options import SERVING_FIELDS, LoadOptions
from rnncell.importers.selection import prefix_advice, select_draft
from rnncell.importers.source import LAYER_LISTS, Arrays, Draft, Fields, Source
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import layer_shapes, weight_shapes
from rnncell.model.weights.native import relaid

_LAYOUT_FIELDS = ("weight_format", "block_c", "block_k", "dtype")
_FORGOTTEN = (
    "nothing would use {names}. Give such tensors to a descriptor's input_layers or output_layers "
    "or, if the model does not need them, list them under its `ignore`"
)

# The axes of each layer's `weight`, by the fields that hold their sizes.
_WEIGHT_AXES = {
    "embedding": ("vocabulary_size", "output_size"),
    "dense": ("output_size", "input_size"),
    "conv1d": ("out_channels", "in_channels", "kernel_size"),
}


class Choice(NamedTuple):
    descriptor: Descriptor
    arrays: Arrays
    unused: tuple[str, ...]  # the file's tensors that are left out


def choose(source: Source, prefix: str | None, options: LoadOptions) -> Choice:
    draft = select_draft(source, prefix, options)
    if draft.recorded:
        _check_agreement(draft.fields, options.given)

    tensors = source.tensors | draft.layer_arrays
    fields = draft.fields | options.given
    for side in options.given.keys() & LAYER_LISTS:
        fields[side] = [_sized(layer, tensors, source) for layer in fields[side] or ()]
    descriptor = Descriptor(**fields)
    if not draft.arrays:  # a cell that was saved before it had weights
        return Choice(descriptor, {}, ())
    layer_arrays = {name: recurrent.tensor(tensors, name) for name in layer_shapes(descriptor)}

    unused = _unused(source, draft, options, layer_arrays.keys())
    forgotten = _forgotten(unused, source, options)
    if prefix is not None:  # the user has set aside all that is not the part's own
        forgotten = [name for name in forgotten if name in draft.module_tensors]
    if forgotten:
        advice = prefix_advice(source) if prefix is None and not options.describes_model else ""
        raise ModelFileError(_FORGOTTEN.format(names=listed(forgotten)) + advice)
    for field, question in draft.questions.items():
        if not options.answers(field):
            raise ModelFileError(question)
    return Choice(descriptor, _laid_out(draft, layer_arrays, descriptor), tuple(unused))


def _laid_out(draft: Draft, layer_arrays: Arrays, descriptor: Descriptor) -> Arrays:
    """All the cell's arrays, in the layouts that the descriptor asks for."""
    arrays = draft.arrays | layer_arrays
    if draft.lacks_biases:
        for name, shape in weight_shapes(descriptor).items():
            if name.startswith("b_x") and name not in arrays:
                arrays[name] = np.zeros(shape)
    if not draft.recorded:
        return arrays
    stored = {field: _recorded(draft.fields, field) for field in _LAYOUT_FIELDS}
    return relaid(arrays, descriptor.replace(**stored), descriptor)


def _unused(source: Source, draft: Draft, options: LoadOptions, named: Set[str]) -> list[str]:
    """The tensors that are left out, where the descriptor's layers take those `named`."""
    if draft.layer_sources is None:
        return [name for name in source.tensors if name not in draft.sources and name not in named]
    # A whole model loses tensors only where the user replaces a list of its layers.
    replaced: set[str] = set()
    for side in options.given.keys() & LAYER_LISTS:
        # The new layers may use the names that `inspect` shows, in place of the file's.
        shown = {name for name in draft.layer_arrays if name.startswith(f"{side}.")}
        replaced |= shown if shown & named else draft.layer_sources[side]
    return sorted(replaced - named)


def _forgotten(unused: list[str], source: Source, options: LoadOptions) -> list[str]:
    """Those that the user has not accounted for."""
    names = [name for name in unused if not options.ignores(name)]
    if not options.describes_model:
        return names
    # Beside a model that is described, what is not floating point is a counter or a label.
    others = {name for name, array in source.tensors.items() if array.dtype.kind in "iubSU"}
    return [name for name in names if name not in others]


def _check_agreement(recorded: Fields, given: Fields) -> None:
    free = SERVING_FIELDS | {*LAYER_LISTS, "frame_size"}
    if given.get("needs_lengths"):  # any model may be made to ask for them
        free |= {"needs_lengths"}
    for field in sorted((given.keys() & Descriptor.model_fields) - free):
        value = _recorded(recorded, field)
        if given[field] != value:
            raise DescriptorError(
                f"the descriptor's {field} is {given[field]!r:.60}, but the file's is {value!r}"
            )


def _recorded(fields: Fields, field: str) -> object:
    return fields.get(field, Descriptor.model_fields[field].default)


def _sized(layer: Fields, tensors: Arrays, source: Source) -> Fields:
    """A layer of the user's, with the sizes that its weight's shape gives."""
    kind = str(layer.get("type"))
    name = layer.get("weight")
    if kind not in _WEIGHT_AXES or not isinstance(name, str):
        return layer
    axes = _WEIGHT_AXES[kind]
    shape = recurrent.tensor(tensors, name).shape
    if len(shape) != len(axes):
        raise ModelFileError(f"a {kind} weight is ({', '.join(axes)}), but {name!r} is {shape}")
    if kind == "dense":
        layer = {"transposed": source.dense_is_transposed} | layer
        if layer["transposed"] is None:
            raise DescriptorError(
                f"{source.format} files hold matrices either way round: say whether {name!r} "
                f"{shape} is `transposed`, which means (input_size, output_size)"
            )
        shape = shape[::-1] if layer["transposed"] else shape
    return dict(zip(axes, shape, strict=True)) | layer
