"""How each tensor lies in the caller's memory.

Every format is the plain array with some axes split and then all of them reordered. So one
reshape and one transposition convert any tensor, and both are views.
"""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.number_types import as_array
from rnncell.model.tensors import Axis, Tensor, tensor_table

Sizes = dict[str, int]  # of axes, outermost first
_ARGUMENTS = {"T": "steps", "N": "batch"}


@dataclass(frozen=True)
class Layout:
    """One tensor in the cell's format. Its plain form is `tnc` or `ck`."""

    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    dtype: str
    format: str
    gates: tuple[str, ...]
    blocks: Sizes = field(hash=False)
    warnings: tuple[str, ...]
    plain_shape: tuple[int, ...]
    _split: tuple[int, ...] = field(repr=False)
    _order: tuple[int, ...] = field(repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def blocked_view(self, plain: NDArray[Any]) -> NDArray[Any]:
        """A view in this layout's shape of an array of `plain_shape`, whatever its strides."""
        return plain.reshape(self._split).transpose(self._order)

    def pack(self, plain: ArrayLike) -> NDArray[Any]:
        """A new array in this layout, with the values and the type of a plain one."""
        return self.blocked_view(self._checked(plain, self.plain_shape, "plain")).copy()

    def unpack(self, packed: ArrayLike) -> NDArray[Any]:
        """A new plain array, with the values and the type of one in this layout."""
        array = self._checked(packed, self.shape, self.format)
        plain = np.empty(self.plain_shape, array.dtype)
        np.copyto(self.blocked_view(plain), array)
        return plain

    def _checked(self, value: ArrayLike, shape: tuple[int, ...], form: str) -> NDArray[Any]:
        array = as_array(self.name, value)
        if array.shape != shape:
            raise TensorError(f"{self.name} must have the {form} shape {shape}, got {array.shape}")
        return array


def layout(
    descriptor: Descriptor, name: str, steps: int | None = None, batch: int | None = None
) -> Layout:
    """The layout of one tensor. `steps` and `batch` default to `max_steps` and `max_batch`."""
    table = tensor_table(descriptor)
    if name not in table:
        raise TensorError(f"this cell has no tensor {name!r}; it has {', '.join(table):.600}")
    call = _call_sizes(descriptor, steps, batch)
    if missing := _missing(table[name], call):
        raise TensorError(
            f"the layout of {name} depends on the call: pass {' and '.join(missing)}, or give "
            f"the descriptor {' and '.join('max_' + argument for argument in missing)}"
        )
    return _derive(descriptor, name, table[name], call)


def layouts(
    descriptor: Descriptor, steps: int | None = None, batch: int | None = None
) -> dict[str, Layout]:
    """Every tensor's layout, leaving out those that need a `steps` or `batch` that is unknown."""
    call = _call_sizes(descriptor, steps, batch)
    return {
        name: _derive(descriptor, name, tensor, call)
        for name, tensor in tensor_table(descriptor).items()
        if not _missing(tensor, call)
    }


def blocking_warnings(descriptor: Descriptor) -> list[str]:
    """The blocks that the packed formats replace, whatever the batch."""
    if "packed" not in (descriptor.activation_format, descriptor.weight_format):
        return []
    every = layouts(descriptor, steps=0, batch=0).values()  # any block divides 0
    return list(dict.fromkeys(warning for each in every for warning in each.warnings))


def _call_sizes(descriptor: Descriptor, steps: object, batch: object) -> Sizes:
    call = {}
    for axis, size, limit in (
        ("T", steps, descriptor.max_steps),
        ("N", batch, descriptor.max_batch),
    ):
        argument = _ARGUMENTS[axis]
        if size is None and (size := limit) is None:
            continue
        if not isinstance(size, Integral) or int(size) < 0:
            raise TensorError(f"{argument} must be an integer of 0 or more, got {size!r}")
        call[axis] = int(size)
        if limit is not None and call[axis] > limit:
            raise TensorError(f"{argument} is {size}, but max_{argument} is {limit}")
    return call


def _missing(tensor: Tensor, call: Sizes) -> list[str]:
    return [_ARGUMENTS[a.name] for a in tensor.axes if a.size is None and a.name not in call]


def _format(descriptor: Descriptor, tensor: Tensor) -> str:
    if tensor.role == "plain":
        return "plain"
    if tensor.role != "sequence":
        return descriptor.weight_format
    if descriptor.activation_format == "packed" and not any(axis.block for axis in tensor.axes):
        return "tnc"
    return descriptor.activation_format


def _derive(descriptor: Descriptor, name: str, tensor: Tensor, call: Sizes) -> Layout:
    sizes = {axis: call[axis.name] if axis.size is None else axis.size for axis in tensor.axes}
    plain = {("G" if a.gates > 1 else "") + a.name: a.gates * size for a, size in sizes.items()}
    format = _format(descriptor, tensor)
    split, order = plain, list(plain)
    blocks: Sizes = {}
    warnings: list[str] = []
    if format == "ntc":
        order[:2] = "N", "T"
    elif format == "packed":
        split, blocks, warnings = _split_into_blocks(descriptor, sizes)
        order = _packed_order(tensor, split)
        if tensor.role != "sequence" and descriptor.dtype == "bfloat16":
            rows = order[-2]
            if split[rows] % 2:
                warnings.append(f"a block of {split[rows]} rows is odd, so it is not paired")
            else:
                split, order = _paired(split, rows), [*order[:-2], f"{rows}/2", order[-1], "pair"]
    return Layout(
        name=name,
        shape=tuple(split[axis] for axis in order),
        axes=tuple(order),
        dtype=tensor.dtype,
        format=format,
        gates=tensor.gates,
        blocks=blocks,
        warnings=tuple(dict.fromkeys(warnings)),
        plain_shape=tuple(plain.values()),
        _split=tuple(split.values()),
        _order=tuple(map(list(split).index, order)),
    )


def _block_names(axis: Axis) -> tuple[str, str]:
    """The axis that counts the blocks, and the axis within one."""
    return f"{axis.name}b", f"b{axis.name.lower()}"


def _split_into_blocks(
    descriptor: Descriptor, sizes: dict[Axis, int]
) -> tuple[Sizes, Sizes, list[str]]:
    split, blocks, warnings = {}, {}, []
    for axis, size in sizes.items():
        if axis.gates > 1:
            split["G"] = axis.gates
        if axis.block is None:
            split[axis.name] = size
            continue
        wanted = getattr(descriptor, axis.block)
        block = size if size % wanted else wanted
        if block != wanted:
            warnings.append(f"{axis.block}={wanted} does not divide {size}, so {size} is used")
        outer, inner = _block_names(axis)
        split[outer], split[inner], blocks[inner] = size // block, block, block
    return split, blocks, warnings


def _packed_order(tensor: Tensor, split: Sizes) -> list[str]:
    """A sequence's blocks run along its rows, and a weight's down its columns."""
    (row_blocks, rows), (column_blocks, columns) = map(_block_names, tensor.axes[-2:])
    if tensor.role == "sequence":
        return ["T", row_blocks, column_blocks, rows, columns]
    return [*(["G"] if "G" in split else []), column_blocks, row_blocks, rows, columns]


def _paired(split: Sizes, rows: str) -> Sizes:
    """Join neighbours along the axis that a product sums over, as `vdpbf16ps` reads them."""
    paired: Sizes = {}
    for axis, size in split.items():
        paired |= {f"{axis}/2": size // 2, "pair": 2} if axis == rows else {axis: size}
    return paired
