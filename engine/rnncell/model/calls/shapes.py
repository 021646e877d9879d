"""The sizes of a call, and the shapes that its tensors have at those sizes."""

from functools import lru_cache, partial

from rnncell.errors import TensorError
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import OPEN_AXES, Layout, check_limit, layout, sizes_of
from rnncell.model.tensors import Shape

_MAX_SIZE = 2**31 - 1  # the CPU keeps a row's length and its number in one 64-bit word


class ShapeFinder:
    """Keeps layouts by batch size, since those of one batch differ only in the time axis."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self._layout = lru_cache(1024)(partial(_layout_of_no_steps, descriptor))

    def shape(self, name: str, steps: int, batch: int) -> Shape:
        form = self._layout(name, batch)
        axes = zip(form.axes, form.shape, strict=True)
        return tuple(steps if axis == "T" else size for axis, size in axes)

    def sizes(self, x_shape: Shape) -> tuple[int, int]:
        """The steps and the batch of x. Refuses a shape that no call has."""
        form = self._layout("x", 0)
        if len(x_shape) != len(form.axes):
            axes = zip(form.axes, form.shape, strict=True)
            sizes = [axis if axis in OPEN_AXES else str(size) for axis, size in axes]
            raise _wrong_x(f"({', '.join(sizes)})", form, x_shape)
        steps, batch = sizes_of(form.axes, x_shape)
        _check_sizes(self.descriptor, steps, batch)
        expected = self.shape("x", steps, batch)
        if x_shape != expected:
            raise _wrong_x(str(expected), form, x_shape)
        return steps, batch


def _layout_of_no_steps(descriptor: Descriptor, name: str, batch: int) -> Layout:
    return layout(descriptor, name, 0, batch)


def _wrong_x(expected: str, form: Layout, found: Shape) -> TensorError:
    axes = ", ".join(form.axes)
    return TensorError(f"x must have shape {expected}, with axes ({axes}), got {found}")


def binding_sizes(descriptor: Descriptor, steps: int | None, batch: int | None) -> tuple[int, int]:
    """The sizes that a binding or a query of its memory names, or else the descriptor's limits."""
    if (steps is None and not descriptor.max_steps) or (batch is None and not descriptor.max_batch):
        raise TensorError(
            "pass the batch and the steps (a binding's max_steps), or give the descriptor "
            "max_batch and max_steps"
        )
    steps, batch = layout(descriptor, "y", steps, batch).plain_shape[:2]
    _check_sizes(descriptor, steps, batch)
    return steps, batch


def _check_sizes(descriptor: Descriptor, steps: int, batch: int) -> None:
    check_limit("steps", steps, descriptor.max_steps or _MAX_SIZE)
    check_limit("batch", batch, descriptor.max_batch or _MAX_SIZE)
