"""From what a file holds and what the user asked for, to a descriptor and named arrays."""

from typing import NamedTuple

import numpy as np

from rnncell.errors import DescriptorError, ModelFileError, listed
from rnncell.importers.drafts import recurrent
from rnncell.importers.options import LAYER_LISTS, SERVING_FIELDS, LoadOptions
from rnncell.importers.source import Arrays, Draft, Fields, Source
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import layer_shapes, weight_shapes
from rnncell.model.weights.native import relaid

_LAYOUT_FIELDS = ("weight_format", "block_c", "block_k", "dtype")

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
    draft = _draft(source, prefix, options)
    for field, question in draft.questions.items():
        if not options.answers(field):
            raise ModelFileError(question)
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
    arrays = draft.arrays | layer_arrays
    if draft.lacks_biases:
        shapes = weight_shapes(descriptor)
        arrays = {name: np.zeros(shapes[name]) for name in shapes if name[:3] == "b_x"} | arrays
    if draft.recorded:
        stored = {
            f: draft.fields.get(f, Descriptor.model_fields[f].default) for f in _LAYOUT_FIELDS
        }
        arrays = relaid(arrays, descriptor.replace(**stored), descriptor)

    taken = draft.sources | layer_arrays.keys()
    unused = tuple(name for name in source.tensors if name not in taken) if draft.sources else ()
    return Choice(descriptor, arrays, unused)


def _draft(source: Source, prefix: str | None, options: LoadOptions) -> Draft:
    if prefix is not None and options.recurrent:
        raise DescriptorError("prefix and the descriptor's `recurrent` both pick a part: give one")
    if isinstance(options.recurrent, dict):
        return recurrent.from_names(options.recurrent, source.tensors)
    if options.recurrent:
        return recurrent.stacked([(name, _part(source, name)) for name in options.recurrent])
    if prefix is not None:
        return _part(source, prefix)
    if source.model:
        try:
            return source.model()
        except ModelFileError as refusal:
            if not source.parts:
                raise
            if not options.describes_model or len(source.parts) > 1:
                raise ModelFileError(f"{refusal}. {_how_to_pick(source)}") from None
    return _only_part(source, options)


def _only_part(source: Source, options: LoadOptions) -> Draft:
    if not source.parts:
        raise ModelFileError(
            f"none of its tensors has a recurrent weight's name: {listed(source.tensors) or '()'}. "
            'Say which they are in a descriptor: {"recurrent": {"weight_ih": "its name", ...}}'
        )
    if len(source.parts) > 1:
        raise ModelFileError(f"it has {len(source.parts)} recurrent parts. {_how_to_pick(source)}")
    (make_draft,) = source.parts.values()
    draft = make_draft()
    others = [name for name in source.tensors if name not in draft.sources]
    if others and not options.describes_model:
        raise ModelFileError(
            f"the file does not say what to do with {listed(others)}. {_how_to_pick(source)}"
        )
    return draft


def _how_to_pick(source: Source) -> str:
    return (
        f"Pick a recurrent part to serve alone with prefix ({listed(source.parts)}), or say what "
        "the model is in a descriptor"
    )


def _part(source: Source, prefix: str) -> Draft:
    """The part of that name or, failing that, the only one below it."""
    if not isinstance(prefix, str):
        raise DescriptorError(f"prefix must be a string, got {prefix!r:.60}")
    path = prefix.rstrip("./")
    below = [name for name in source.parts if name.startswith((f"{path}.", f"{path}/"))]
    matches = [path] if path in source.parts else below
    if len(matches) != 1:
        raise ModelFileError(
            f"{prefix!r} must pick one recurrent part, and picks {len(matches)}; the file has "
            f"{listed(source.parts) or 'none'}"
        )
    return source.parts[matches[0]]()


def _check_agreement(recorded: Fields, given: Fields) -> None:
    for field in sorted((given.keys() & Descriptor.model_fields) - SERVING_FIELDS):
        value = recorded.get(field, Descriptor.model_fields[field].default)
        if field not in (*LAYER_LISTS, "frame_size") and given[field] != value:
            raise DescriptorError(
                f"the descriptor's {field} is {given[field]!r:.60}, but the file's is {value!r}"
            )


def _sized(layer: Fields, tensors: Arrays, source: Source) -> Fields:
    """A layer of the user's, with the sizes that its weight's shape gives."""
    kind, name = str(layer.get("type")), layer.get("weight")
    if kind not in _WEIGHT_AXES or not isinstance(name, str):
        return layer
    axes, shape = _WEIGHT_AXES[kind], recurrent.tensor(tensors, name).shape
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
