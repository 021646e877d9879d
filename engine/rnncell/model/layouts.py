"""How each tensor lies in the caller's memory.

Every format is the plain array with some axes split and then all of them reordered. So one
reshape and one transposition convert any tensor, and both are views.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.number_types import as_array
from rnncell.model.tensors import Axis, Shape, Tensor, tensor_table

Sizes = dict[str, int]  # of axes, outermost first
BATCH_AXES = ("N", "Nb", "bn")  # the batch, or in the packed format its blocks and their size
OPEN_AXES = ("T", *BATCH_AXES)  # whose sizes come with each call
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
    missing = _missing(table[name], call)
    if missing:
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
    """A warning for each block that does not divide its axis, but for the batch's."""
    if "packed" not in (descriptor.activation_format, descriptor.weight_format):
        return []
    every = layouts(descriptor, steps=0, batch=0).values()  # any block divides 0
    return list(dict.fromkeys(warning for each in every for warning in each.warnings))


def sizes_of(axes: Sequence[object], shape: Shape) -> tuple[int, int]:
    """The steps and the batch of a sequence with these axes and this shape."""
    sizes = dict(zip(axes, shape, strict=True))
    return sizes["T"], math.prod(sizes.get(axis, 1) for axis in BATCH_AXES)


def check_limit(name: str, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise TensorError(f"{name} is {size}, but max_{name} is {limit}")


def _call_sizes(descriptor: Descriptor, steps: object, batch: object) -> Sizes:
    """The sizes of the axes T and N, as far as they are known."""
    call = {}
    for axis, given, limit in (
        ("T", steps, descriptor.max_steps),
        ("N", batch, descriptor.max_batch),
    ):
        size = limit if given is None else given
        if size is None:
            continue
        if not isinstance(size, Integral) or int(size) < 0:
            raise TensorError(f"{_ARGUMENTS[axis]} must be an integer of 0 or more, got {size!r}")
        call[axis] = int(size)
        check_limit(_ARGUMENTS[axis], call[axis], limit)
    return call


def _missing(tensor: Tensor, call: Sizes) -> list[str]:
    """The arguments that the tensor's layout needs, and that the call lacks."""
    open_axes = [axis.name for axis in tensor.axes if axis.size is None]
    return [_ARGUMENTS[name] for name in open_axes if name not in call]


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
    plain = {_plain_name(axis): axis.gates * size for axis, size in sizes.items()}
    format = _format(descriptor, tensor)
    split = plain  # the axes in their plain order, some of them split in two
    order = list(plain)  # the same axes in the order of memory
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
                split = _paired(split, rows)
                order = [*order[:-2], f"{rows}/2", order[-1], "pair"]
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


def _plain_name(axis: Axis) -> str:
    return f"G{axis.name}" if axis.gates > 1 else axis.name


def _block_names(axis: Axis) -> tuple[str, str]:
    """The axis that counts the blocks, and the axis within one."""
    return f"{axis.name}b", f"b{axis.name.lower()}"


def _split_into_blocks(
    descriptor: Descriptor, sizes: dict[Axis, int]
) -> tuple[Sizes, Sizes, list[str]]:
    """The split axes, the sizes of the blocks, and a warning for each block that was replaced."""
    split = {}
    blocks = {}
    warnings = []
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
        split[outer] = size // block
        split[inner] = blocks[inner] = block
    return split, blocks, warnings


def _packed_order(tensor: Tensor, split: Sizes) -> list[str]:
    """A sequence's blocks run along its rows, and a weight's down its columns."""
    row_blocks, rows = _block_names(tensor.axes[-2])
    column_blocks, columns = _block_names(tensor.axes[-1])
    if tensor.role == "sequence":
        return ["T", row_blocks, column_blocks, rows, columns]
    gates = ["G"] if "G" in split else []
    return [*gates, column_blocks, row_blocks, rows, columns]


def _paired(split: Sizes, rows: str) -> Sizes:
    """Join neighbours along the axis that a product sums over, as `vdpbf16ps` reads them."""
    paired: Sizes = {}
    for axis, size in split.items():
        if axis == rows:
            paired[f"{axis}/2"] = size // 2
            paired["pair"] = 2
        else:
            paired[axis] = size
    return paired
