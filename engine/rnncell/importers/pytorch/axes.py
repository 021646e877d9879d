"""Finds the axes of a module's inputs that may have any size, by calling it at other sizes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple

import torch

_MOST_TRIALS = 200  # for one axis; a batch that five inputs share needs fewer
_GROWTH = 3


class InputAxis(NamedTuple):
    input: int
    dim: int


class OpenSize(NamedTuple):
    """Axes that must grow together, such as the batch of x and of the states."""

    axes: tuple[InputAxis, ...]
    inputs: list[torch.Tensor]  # in which they have grown
    outputs: Sequence[torch.Tensor]  # the module's, for those inputs


def open_sizes(
    call: Callable[..., Sequence[torch.Tensor]], example: Sequence[torch.Tensor]
) -> list[OpenSize]:
    sizes = {
        InputAxis(position, dim): size
        for position, tensor in enumerate(example)
        for dim, size in enumerate(tensor.shape)
    }
    found: list[OpenSize] = []
    for axis in sizes:
        if any(axis in size.axes for size in found):
            continue
        for axes in islice(_groups_with(axis, sizes), _MOST_TRIALS):
            inputs = _grown(example, axes)
            try:
                outputs = call(*inputs)
            except Exception:  # a module may refuse a size in any way
                continue
            found.append(OpenSize(axes, inputs, outputs))
            break
    return found


def _groups_with(axis: InputAxis, sizes: dict[InputAxis, int]) -> Iterator[tuple[InputAxis, ...]]:
    """The axis with others of its size, one from an input at most. Small groups come first."""
    alike = [other for other in sizes if sizes[other] == sizes[axis] and other.input != axis.input]
    inputs = sorted({other.input for other in alike})
    for count in range(len(inputs) + 1):
        for chosen in combinations(inputs, count):
            choices = [[other for other in alike if other.input == each] for each in chosen]
            for others in product(*choices):
                yield axis, *others


def _grown(example: Sequence[torch.Tensor], axes: Sequence[InputAxis]) -> list[torch.Tensor]:
    """Entries are repeated in place, so ids stay valid and sorted lengths stay sorted."""
    inputs = list(example)
    size = example[axes[0].input].shape[axes[0].dim]
    sources = torch.arange(size + _GROWTH) * size // (size + _GROWTH)
    for position, tensor in enumerate(example):
        dims = [axis.dim for axis in axes if axis.input == position]
        if dims:
            inputs[position] = tensor.index_select(dims[0], sources)
        elif _may_be_lengths(tensor, size):  # so the longest row still fills the axis
            inputs[position] = torch.where(tensor == size, size + _GROWTH, tensor)
    generator = torch.Generator().manual_seed(0)  # the user's own is left where it is
    return [_varied(tensor, generator) for tensor in inputs]


def _may_be_lengths(tensor: torch.Tensor, steps: int) -> bool:
    is_integer = tensor.dtype in (torch.int32, torch.int64)
    return is_integer and tensor.ndim == 1 and int(tensor.max()) == steps


def _varied(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """An example is often all zeros, on which a wrong export could agree with the module."""
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor + torch.rand(tensor.shape, generator=generator)
