"""One call of a layer. What its converter does not take is refused, and so is never ignored.

A converter is a function of a `LayerCall` and of the arguments that the layer is called with. An
argument that is not among its parameters is refused, as is a setting or a weight that it leaves.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError, listed
from rnncell.importers.drafts.recurrent import tensor
from rnncell.importers.keras.config import check_built_in, decoded, name_of
from rnncell.importers.keras.conversion import versions
from rnncell.importers.keras.conversion.builder import BOOL, KerasTensor, OnnxBuilder
from rnncell.importers.keras.files import KerasFile
from rnncell.importers.keras.weights import LayerWeights
from rnncell.importers.source import Array, Fields

Result = KerasTensor | list[KerasTensor]
Converter = Callable[..., Result]

_REQUIRED: Any = object()
# Settings of any layer that bear on training, or on how it was built, and not on its result.
_INERT = {"name", "trainable", "seed", "batch_input_shape", "autocast"}
_INERT_ENDINGS = ("_initializer", "_regularizer", "_constraint")
# A layer of any of these is computed in float32.
_FLOAT_POLICIES = {None, "float32", "float64", "float16", "bfloat16"}
_FLOAT_POLICIES |= {"mixed_float16", "mixed_bfloat16"}


@dataclass
class ChainNotes:
    """What a cell must know of a model beyond its graph. A cell has lengths in place of masks."""

    mask_source: str | None = None  # the first layer that makes a mask
    masked: list[str] = field(default_factory=list)  # the layers across time that get a mask
    unmasked: list[str] = field(default_factory=list)  # and those that get none
    input_weights: set[str] | None = None  # the tensors before the first recurrent layer
    top_output: KerasTensor | None = None  # of the last recurrent layer so far


@dataclass
class ModelConversion:
    """What the calls of one model share. With `chain`, masks are noted there and left out."""

    file: KerasFile
    builder: OnnxBuilder
    find_converter: Callable[[Fields], Converter]
    chain: ChainNotes | None = None
    used_weights: set[str] = field(default_factory=set)
    lost_masks: set[str] = field(default_factory=set)  # tensors whose mask a layer has taken off

    def call(self, layer: Fields, weights: LayerWeights, /, *args: Any, **kwargs: Any) -> Result:
        with self.opened(layer, weights) as call:
            if kwargs.pop("training", None):
                raise ModelFileError("it is called with training=True")
            return call_with(self.find_converter(layer), call, *args, **kwargs)

    @contextmanager
    def opened(self, layer: Fields, weights: LayerWeights) -> Iterator[LayerCall]:
        """The block must take all of the layer's settings and weights."""
        outer_scope = self.builder.scope
        self.builder.scope = name_of(layer)
        try:
            self.builder.spend_a_node()  # a layer may write none, and yet be called without end
            check_built_in(layer)
            call = LayerCall(self, layer, self.file.own_or_shared(layer, weights))
            yield call
            call.check_all_taken()
        except ModelFileError as error:
            title = f"layer {name_of(layer)!r:.200} ({layer['class_name']:.100})"
            raise ModelFileError(f"{title}: {error}") from None
        finally:
            self.builder.scope = outer_scope


def call_with(function: Converter, /, *args: Any, **kwargs: Any) -> Result:
    """Call it, or refuse the arguments that it has no parameter for."""
    given = {name: value for name, value in kwargs.items() if value is not None}
    try:
        inspect.signature(function).bind(*args, **given)
    except TypeError as error:
        raise ModelFileError(f"its arguments are not understood: {error!s:.200}") from None
    return function(*args, **given)


class LayerCall:
    def __init__(self, conversion: ModelConversion, layer: Fields, weights: LayerWeights) -> None:
        self.conversion = conversion
        self.layer = layer
        self.weights = weights
        self._untaken = {
            name
            for name in layer["config"]
            if name not in _INERT and not name.endswith(_INERT_ENDINGS)
        }
        self._weight_names = iter(weights.names)

    @property
    def class_name(self) -> str:
        return str(self.layer["class_name"])

    def is_since(self, version: tuple[int, int]) -> bool:
        """Whether the Keras that wrote the file is this one or later."""
        if not self.conversion.file.version:
            raise ModelFileError("what it computes depends on Keras's version, which is absent")
        return self.conversion.file.version >= version

    def setting(self, name: str, default: Any = _REQUIRED) -> Any:
        """`default` is for a setting that some versions of Keras do not write."""
        self._untaken.discard(name)
        value = self.layer["config"].get(name, default)
        if value is _REQUIRED:
            raise ModelFileError(f"its setting {name!r} is missing")
        return decoded(value)

    def other_settings(self) -> Fields:
        return {name: self.setting(name) for name in sorted(self._untaken)}

    def choice(self, name: str, *allowed: Any) -> Any:
        """A setting that must be one of these. Where it is absent, it is the first."""
        value = self.setting(name, allowed[0])
        if value not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise ModelFileError(f"{name} is {value!r:.100}; only {choices} is supported")
        return value

    def ignore(self, *names: str) -> None:
        """For settings that have no bearing on the layer's result."""
        self._untaken.difference_update(names)

    def weight(self, *shape: int | None) -> Array:
        """The layer's next tensor, which must have this shape. None fits any size."""
        name = next(self._weight_names, None)
        if name is None:
            raise ModelFileError("the file lacks some of its weights: was it saved before it ran?")
        return self.named_weight(name, *shape)

    def named_weight(self, name: str, *shape: int | None) -> Array:
        array = tensor(self.conversion.file.tensors, name)
        sizes = zip(shape, array.shape, strict=False)
        if array.ndim != len(shape) or any(size not in (None, found) for size, found in sizes):
            raise ModelFileError(f"{name!r:.200} should be {shape}, and is {array.shape}")
        self.conversion.used_weights.add(name)
        return array.astype(np.float32, copy=False)

    def skip_weight(self) -> None:
        self.conversion.used_weights.add(next(self._weight_names, ""))

    def mask_of(self, x: KerasTensor, given: KerasTensor | None) -> KerasTensor | None:
        """The mask that the layer was called with, or else the one that came with `x`."""
        return given.cast(BOOL) if given else x.mask

    def passes_on_masks_of_lists(self) -> bool:
        return self.is_since(versions.MERGED_MASKS_UNITE) or not self.is_since(versions.KERAS_3)

    def made_mask(self) -> None:
        chain = self.conversion.chain
        if chain and not chain.mask_source:
            chain.mask_source = name_of(self.layer)

    def steps_to_skip(self, mask: KerasTensor | None) -> KerasTensor | None:
        """The mask that a layer across time must obey: none, where a cell's lengths replace it."""
        if mask and mask.rank != 2:
            raise ModelFileError(f"its mask must be (batch, steps), got {mask.shape}")
        chain = self.conversion.chain
        if chain is None:
            return mask
        (chain.masked if mask else chain.unmasked).append(name_of(self.layer))
        return None

    def check_all_taken(self) -> None:
        if "dtype" in self._untaken:
            policy = self.setting("dtype")
            policy = policy["config"].get("name") if isinstance(policy, dict) else policy
            if policy not in _FLOAT_POLICIES:
                raise ModelFileError(f"its dtype is {policy!r:.100}; only floating point works")
        if self._untaken:
            raise ModelFileError(f"the setting {listed(sorted(self._untaken))} is not understood")
        left = [name for name in self.weights.names if name not in self.conversion.used_weights]
        if left:
            raise ModelFileError(f"nothing would use its weights {listed(left)}")


def tensors_in(inputs: object, counts: Sequence[int] = ()) -> list[KerasTensor]:
    """The inputs of a layer that takes a list. `counts` are the lengths that it may have."""
    tensors: list[Any] = inputs if isinstance(inputs, list) else [inputs]
    if not all(isinstance(each, KerasTensor) for each in tensors):
        raise ModelFileError("it is given a constant, where it takes a layer's output")
    if counts and len(tensors) not in counts:
        raise ModelFileError(f"it takes {counts[0]} tensors, and is given {len(tensors)}")
    return tensors
