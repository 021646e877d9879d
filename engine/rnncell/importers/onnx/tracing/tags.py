"""Tags: numbers that stand for the elements of the tensors that the model computes.

x and each layer's result own a range of tags: first + row * width + feature, where a row is
step * batch + n, or n alone once time is pooled away. Transposes, reshapes and the like move tags
as they would move values, so the tags that reach a node show which elements it really takes.
"""

import math
from typing import NamedTuple

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.chain import LayerChain
from rnncell.importers.source import Array

# In one tensor. Wide layers have large weights, so only a large file needs many tags.
_TAGS_OF_ANY_FILE = 2**21
_TAGS_PER_FILE_BYTE = 256
_MOST_TAGS = 2**25  # 256 MiB

# How many tensors of the largest size a trace may hold, and may make in all.
_TENSORS_AT_ONCE = 4
_TENSORS_IN_ALL = 128


class TagLimits:
    """Bounds a trace's memory and time, which grow with the sizes that the graph fixes."""

    def __init__(self, file_bytes: int) -> None:
        self._in_tensor = min(_TAGS_OF_ANY_FILE + _TAGS_PER_FILE_BYTE * file_bytes, _MOST_TAGS)
        self._made = 0

    def check_tensor(self, count: int) -> None:
        _check(count, self._in_tensor, "in one tensor")

    def add_tensor(self, count: int, held: int) -> None:
        """`held` is the number of tags in all the tensors that are still needed."""
        self._made += count
        _check(held, _TENSORS_AT_ONCE * self._in_tensor, "at once")
        _check(self._made, _TENSORS_IN_ALL * self._in_tensor, "in all")


def _check(count: int, limit: int, where: str) -> None:
    if count > limit:
        raise ModelFileError(
            f"at the graph's fixed sizes it computes {count} elements {where}; the limit for this "
            f"file is {limit}: export it with smaller or open sizes, as a cell takes any"
        )


class TagRange(NamedTuple):
    first: int
    rows: int
    width: int

    @property
    def tags(self) -> Array:
        return self.first + np.arange(self.rows * self.width).reshape(self.rows, self.width)

    def locate(self, tags: Array) -> tuple[Array, Array]:
        """The row and the feature of each tag."""
        return np.divmod(tags - self.first, self.width)

    def is_all_of(self, tags: Array) -> bool:
        """`same_elements` as this range's tags, without the sorting."""
        size = self.rows * self.width
        if tags.size != size or not self.first <= tags.min() <= tags.max() < self.first + size:
            return False
        seen = np.zeros(size, bool)
        seen[tags.ravel("K") - self.first] = True
        return bool(seen.all())


def same_elements(tags: Array, others: Array) -> bool:
    return tags.size == others.size and np.array_equal(np.sort(tags, None), np.sort(others, None))


def places_in(whole: Array, tags: Array) -> Array:
    """Where each tag stands in a flattened tensor that holds them all."""
    order = np.argsort(whole, axis=None)
    return order[np.searchsorted(whole.ravel(), tags, sorter=order)]


def in_order(tags: Array) -> bool:
    """Whether axes may have been swapped, split or joined, but none was shuffled or repeated."""
    return all((np.diff(tags, axis=axis) > 0).all() for axis in range(tags.ndim))


def keeps_axes(rows: Array, batch: int) -> bool:
    """Whether steps and rows each lie along one axis. A Reshape for a Transpose cuts both."""
    return all(
        sum(np.ptp(index, axis).any() for axis in range(rows.ndim)) <= 1
        for index in np.divmod(rows, batch)
    )


class TagTracker:
    """The chain of layers found so far, and the tags of what its last one gives."""

    def __init__(self, steps: int, batch: int, chain: LayerChain, limits: TagLimits) -> None:
        self.steps = steps
        self.batch = batch
        self.chain = chain
        self.limits = limits
        self._unused_tag = 0
        self.current = self._new_range(steps * batch, chain.x_size)  # x, until a layer comes
        self.lengths: Array | None = None  # where the recurrent layers take them
        self.final_states: Array | None = None  # (N, D * K) tags, while `current` is y

    @property
    def last_steps(self) -> Array | int:
        """Each sequence's last valid step."""
        return self.steps - 1 if self.lengths is None else self.lengths - 1

    def new_tags(self, shape: tuple[int, ...]) -> Array:
        """For a tensor outside the chain."""
        return self._new_range(1, math.prod(shape)).tags.reshape(shape)

    def advance(self, rows: int | None = None) -> TagRange:
        """Begin the range that the chain's new last layer gives."""
        self.current = self._new_range(rows or self.current.rows, self.chain.frame.width)
        self.final_states = None
        return self.current

    def place(self, tags: Array) -> tuple[Array, Array]:
        """The row and the feature of each element of a tensor that holds all of `current`.

        A tensor that holds a selection which a layer can make, gets that layer.
        """
        if not self.current.is_all_of(tags):
            tags = self._select(tags)
        return self.current.locate(tags)

    def frames(self, tags: Array, axes: int = 1) -> Array:
        """The rows of a tensor whose last `axes` axes must hold one whole frame."""
        shape = (*tags.shape[: tags.ndim - axes], -1)
        rows, features = (index.reshape(shape) for index in self.place(tags))
        width = self.current.width
        has_whole_frames = features.shape[-1] == width and (features == np.arange(width)).all()
        if not has_whole_frames or np.ptp(rows, -1).any():
            raise ModelFileError(
                "it acts across steps or rows, or on rearranged features, and a layer acts on the "
                "features of one step"
            )
        return rows[..., 0]

    def tags_of(self, rows: Array) -> Array:
        first, _, width = self.current
        tags: Array = first + rows[..., None] * width + np.arange(width)
        return tags

    def _new_range(self, rows: int, width: int) -> TagRange:
        self.limits.check_tensor(rows * width)
        new = TagRange(self._unused_tag, rows, width)
        self._unused_tag += rows * width
        return new

    def _select(self, tags: Array) -> Array:
        """The same tensor in the tags of a new range, whose layer makes this selection."""
        chosen = self._pool(tags)
        if chosen is None:
            chosen = self._crop(tags)
        if chosen is None:
            raise ModelFileError(self._why_not_whole(tags))
        return self.advance(len(chosen)).first + places_in(chosen, tags)

    def _pool(self, tags: Array) -> Array | None:
        if self.chain.parts and self.current.rows > self.batch:
            last_step = self.tags_of(self.last_steps * self.batch + np.arange(self.batch))
            for name, chosen in (("last_step", last_step), ("final_states", self.final_states)):
                if chosen is not None and same_elements(tags, chosen):
                    self.chain.add(name)
                    return chosen
        return None

    def _crop(self, tags: Array) -> Array | None:
        """Dropping a convolution's first positions is the same as padding less before it."""
        match self.chain.layers[-2:]:
            case [{"type": "reflect_pad"} as pad, {"type": "conv1d", "padding": 0} as conv]:
                channels, length = self.chain.frame
                dropped = length - tags.size // (self.current.rows * channels)
                kept = self.current.tags.reshape(-1, channels, length)[..., dropped:]
                if 0 < dropped * conv["stride"] <= pad["left"] and same_elements(tags, kept):
                    pad["left"] -= dropped * conv["stride"]
                    return kept.reshape(self.current.rows, -1)
        return None

    def _why_not_whole(self, tags: Array) -> str:
        if np.isin(tags, self.current.tags).all():
            return (
                "it takes some of the steps or features, and a layer takes them all, each row's "
                "last valid step, or the top layer's final h"
            )
        return "the graph branches here, or mixes in a state or another input; a cell is a chain"
