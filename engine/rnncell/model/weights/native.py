"""A cell's weights as the caller gave them: checked, copied once, and never changed."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rnncell.errors import TensorError, listed
from rnncell.model.descriptor import Descriptor
from rnncell.model.layers import Conv1d, Dense, Shapes
from rnncell.model.layouts import layout
from rnncell.model.number_types import FLOAT_TYPES, Floats, as_float32
from rnncell.model.products import scan_products
from rnncell.model.tensors import TORCH_NAME, layer_shapes, tensor_table, weight_shapes
from rnncell.model.weights.fingerprint import fingerprint
from rnncell.model.weights.torch_names import (
    TorchNames,
    Transpose,
    check_matches_torch,
    transpose_in_strips,
)

Naming = Literal["native", "torch"]


class _Schema:
    """What the descriptor and the names settle, whatever the values are."""

    def __init__(self, descriptor: Descriptor, names: Collection[str]) -> None:
        self.native_shapes = weight_shapes(descriptor)
        self.layer_shapes = layer_shapes(descriptor)
        self.torch = self._recognize_torch(descriptor, names)
        if self.torch:
            self.given_shapes = self.torch.shapes | self.layer_shapes
        else:
            self.given_shapes = {n: layout(descriptor, n).shape for n in self.native_shapes}
        _check_names(self.given_shapes, names)
        native_names = self.torch.native_names if self.torch else {}
        types = _narrow_types(descriptor)
        self.narrow_types = {
            name: types.get(native_names.get(name, name), set()) - {"float32"} for name in names
        }

    def _recognize_torch(self, descriptor: Descriptor, names: Collection[str]) -> TorchNames | None:
        torch = [name for name in names if TORCH_NAME.fullmatch(name)]
        if not torch:
            return None
        native = [n for n in names if n in self.native_shapes and n not in self.layer_shapes]
        if native:
            raise TensorError(
                f"the weights mix native names ({listed(native)}) and PyTorch's ({listed(torch)})"
            )
        check_matches_torch(descriptor)
        return TorchNames(descriptor, like=torch)


_schema = lru_cache(64)(_Schema)  # training sets weights of the same names at each step


class Weights:
    """Named float32 tensors that fit a descriptor.

    Only the given form is kept, read-only, as `given`. The other forms are made on request.
    """

    def __init__(self, descriptor: Descriptor, arrays: Mapping[str, object]) -> None:
        if not isinstance(arrays, Mapping) or not all(isinstance(name, str) for name in arrays):
            raise TensorError(f"weights must map names to arrays, got {type(arrays).__name__}")
        self.descriptor = descriptor
        schema = _schema(descriptor, tuple(arrays))
        self._shapes = schema.native_shapes
        self._layer_shapes = schema.layer_shapes
        self._torch = schema.torch
        given = {}
        for name, shape in schema.given_shapes.items():
            array = as_float32(name, arrays[name], copy=True)
            if array.shape != shape:
                raise TensorError(f"{name} must have shape {shape}, got {array.shape}")
            _check_range(name, array, schema.narrow_types[name])
            array.flags.writeable = False
            given[name] = array
        self.given: Mapping[str, Floats] = MappingProxyType(given)
        if self._torch:
            for scan in descriptor.scans:
                name = "b" + scan.suffix
                _check_range(f"{name}, the sum of two biases,", self.plain[name], ())

    @property
    def plain(self) -> Mapping[str, Floats]:
        """The native tensors in their `ck` shapes, with any strides, without `forget_bias`.

        A look-up converts the tensor unless it was given so: hold on to it while it is needed.
        """
        return _Computed(self._shapes, self._plain)

    @cached_property
    def version(self) -> str:
        return fingerprint(self.descriptor, self.given)

    def equal(self, arrays: Mapping[str, Floats]) -> bool:
        if arrays.keys() != self.given.keys():
            return False
        # After an optimiser's step, the smallest tensor already tells.
        names = sorted(arrays, key=lambda name: self.given[name].size)
        return all(np.array_equal(self.given[name], arrays[name]) for name in names)

    def named(self, naming: Naming = "native") -> dict[str, Floats]:
        """Copies of the weights. With the naming that they were given in, the values are exact."""
        if naming == ("torch" if self._torch else "native"):
            return {name: array.copy() for name, array in self.given.items()}
        if naming == "native":
            return {n: layout(self.descriptor, n).pack(self.plain[n]) for n in self._shapes}
        return self._renamed(self.plain, naming, TorchNames.from_weights)

    def renamed_gradients(
        self,
        plain: Mapping[str, Floats],
        naming: Naming,
        transpose: Transpose = transpose_in_strips,
    ) -> dict[str, Floats]:
        """Copies of plain gradients, under a naming other than the native one."""
        return self._renamed(plain, naming, partial(TorchNames.from_gradients, transpose=transpose))

    def transposed(self, name: str) -> Floats:
        """`w_t` or `r_t`, with any scan's suffix, in its layout."""
        table = tensor_table(self.descriptor)
        names = [each for each, tensor in table.items() if tensor.role == "transposed"]
        if name not in names:
            raise TensorError(f"the transposed weights are {listed(names)}, got {name!r}")
        return layout(self.descriptor, name).pack(self.plain[name.replace("_t", "", 1)].T)

    def _plain(self, name: str) -> Floats:
        if self._torch and name not in self._layer_shapes:
            return self._torch.to_native(name, self.given)
        if self.given[name].shape == self._shapes[name]:
            return self.given[name]
        return layout(self.descriptor, name).unpack(self.given[name])

    def _renamed(
        self,
        plain: Mapping[str, Floats],
        naming: Naming,
        to_torch: Callable[[TorchNames, Mapping[str, Floats]], dict[str, Floats]],
    ) -> dict[str, Floats]:
        if naming != "torch":
            raise TensorError(f"naming must be 'native' or 'torch', got {naming!r}")
        if not self._torch:
            check_matches_torch(self.descriptor.replace(forget_bias=0.0))  # it goes into the bias
        arrays = to_torch(self._torch or TorchNames(self.descriptor), plain)
        return arrays | {name: plain[name].copy() for name in self._layer_shapes}


def relaid(
    arrays: Mapping[str, NDArray[Any]], old: Descriptor, new: Descriptor
) -> dict[str, NDArray[Any]]:
    """Convert weights from `old`'s layouts to `new`'s. The descriptors differ only in those."""
    moved = dict(arrays)
    for name in arrays.keys() & weight_shapes(old).keys():
        source = layout(old, name)
        target = layout(new, name)
        if source != target:
            moved[name] = target.pack(source.unpack(arrays[name]))
    return moved


class _Computed(Mapping[str, Floats]):
    """Arrays that are computed at each look-up."""

    def __init__(self, shapes: Shapes, compute: Callable[[str], Floats]) -> None:
        self._shapes = shapes
        self._compute = compute

    def __getitem__(self, name: str) -> Floats:
        if name not in self:
            raise KeyError(name)
        return self._compute(name)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _check_names(expected: Collection[str], given: Collection[str]) -> None:
    faults = {
        "missing": [name for name in expected if name not in given],
        "unexpected": [name for name in given if name not in expected],
    }
    causes = [f"{fault} {listed(names)}" for fault, names in faults.items() if names]
    if causes:
        raise TensorError(f"the weights do not fit this cell: {'; '.join(causes)}")


def _narrow_types(descriptor: Descriptor) -> dict[str, set[str]]:
    """The types that each native matrix is multiplied in."""
    types: dict[str, set[str]] = {}
    for scan in descriptor.scans:
        for product in scan_products(descriptor, scan):
            types[product.weight + scan.suffix] = {product.dtype}
    for layer in descriptor.input_layers + descriptor.output_layers:
        if isinstance(layer, Dense | Conv1d):
            types.setdefault(layer.weight, set()).add(descriptor.dtype_of(layer))
    return types


def _check_range(name: str, array: Floats, types: Collection[str]) -> None:
    largest = max(array.max(), -array.min())  # NaN shows in both, and nothing is allocated
    if not math.isfinite(largest):
        raise TensorError(f"{name} holds NaN, infinity or a value that overflows float32")
    for dtype in FLOAT_TYPES.keys() & types:  # integers are scaled to fit
        with np.errstate(over="ignore"):
            if not np.isfinite(largest.astype(FLOAT_TYPES[dtype])):
                raise TensorError(f"{name} reaches {largest:g}, which overflows {dtype}")
