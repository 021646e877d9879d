"""The descriptor that a user gives to `load`: any of a descriptor's fields, and three more."""

import fnmatch
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rnncell.errors import DescriptorError, listed
from rnncell.graphs.audio.shipped import SHIPPED_DESCRIPTORS
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.importers.source import Fields
from rnncell.model.descriptor import Descriptor

DescriptorLike = Descriptor | GraphDescriptor | Mapping[str, Any] | str | os.PathLike[str]

# How a model is served, as opposed to what it computes.
SERVING_FIELDS = frozenset(
    {"dtype", "input_product_dtype", "activation_format", "weight_format"}
    | {"block_n", "block_c", "block_k", "max_steps", "max_batch"}
)


class LoadOptions(BaseModel):
    """The descriptor's own fields are checked later, once the file has filled in the rest."""

    model_config = ConfigDict(extra="allow")

    recurrent: (
        Annotated[list[str], Field(min_length=1)]  # parts to stack, bottom first
        | Annotated[dict[str, str], Field(min_length=1)]  # from a known name to the file's
        | None
    ) = None
    mask: Literal["lengths"] | None = None
    ignore: list[str] = []  # names or globs of the tensors that may go unused
    input_layers: list[Fields] | None = None
    output_layers: list[Fields] | None = None

    @property
    def given(self) -> Fields:
        """The descriptor's fields among those given."""
        fields = self.model_dump(exclude={"recurrent", "mask", "ignore"}, exclude_unset=True)
        if self.mask:
            fields["needs_lengths"] = True
        return fields

    @property
    def describes_model(self) -> bool:
        return bool(self.recurrent or self.given.keys() - SERVING_FIELDS)

    def answers(self, field: str) -> bool:
        """Whether the user has settled a field that the file leaves open."""
        given = self.given
        if field == "needs_lengths":  # a mask is never dropped, so only True settles this
            return given.get(field) is True
        is_complete = {"kind", "input_size", "hidden_size"} <= given.keys()
        return field in given or is_complete  # a complete descriptor means its defaults too

    def ignores(self, name: str) -> bool:
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in self.ignore)


def read_fields(descriptor: DescriptorLike | None) -> Fields:
    """What a user's descriptor states, whichever way it is given."""
    if isinstance(descriptor, str | os.PathLike):
        fields = _shipped_or_read(os.fspath(descriptor))
    elif isinstance(descriptor, Descriptor):
        fields = descriptor.model_dump()
    elif isinstance(descriptor, GraphDescriptor):
        fields = descriptor.stated_fields()
        if "dtype" in descriptor.model_fields_set:  # even float32 replaces a saved graph's
            fields["dtype"] = descriptor.dtype
    else:
        fields = {} if descriptor is None else descriptor
    if not isinstance(fields, Mapping):
        raise DescriptorError(f"a descriptor must map fields to values, got {fields!r:.60}")
    return dict(fields)


def read_options(descriptor: DescriptorLike | None) -> LoadOptions:
    try:
        return LoadOptions.model_validate(read_fields(descriptor))
    except ValidationError as error:
        raise DescriptorError.summarizing(error) from None


def _shipped_or_read(name: str) -> Any:
    path = Path(name)
    is_bare_word = name == path.stem
    if not is_bare_word or os.path.isfile(name):  # noqa: PTH113, which raises on long names
        return _read_json(path)
    if name not in SHIPPED_DESCRIPTORS:
        raise DescriptorError(
            f"cannot read the descriptor {name:.200}: there is no such file, and the shipped "
            f"descriptors are {listed(SHIPPED_DESCRIPTORS, most=20)}"
        )
    return SHIPPED_DESCRIPTORS[name].stated_fields()


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise DescriptorError(f"cannot read the descriptor {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise DescriptorError(f"the descriptor {path} is not valid JSON: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} stands twice in one object")
        fields[key] = value
    return fields
