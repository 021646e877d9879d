"""A tensor whose values are known only at run time."""

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from rnncell.cpu.slots.building.builder import ProgramBuilder

Slots = NDArray[np.int32]  # slot numbers; those of constants are negative


class SlotTensor:
    """The slot of each element. Some elements may be constants, as padding is.

    It is no numpy array, and numpy refuses it: slot numbers must never pass for values. To move
    its elements in a way that has no method here, use `ProgramBuilder.move`.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes to `__radd__`

    def __init__(self, builder: ProgramBuilder, slots: Slots) -> None:
        self.builder = builder
        self.slots = np.asarray(slots)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a SlotTensor has no values yet; move its elements with builder.move")

    def __bool__(self) -> NoReturn:
        raise TypeError("a SlotTensor has no values yet")

    def __repr__(self) -> str:
        return f"SlotTensor(shape={self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    @property
    def ndim(self) -> int:
        return self.slots.ndim

    @property
    def size(self) -> int:
        return self.slots.size

    def __getitem__(self, index: Any) -> SlotTensor:
        return SlotTensor(self.builder, self.slots[index])

    def reshape(self, *shape: Any) -> SlotTensor:
        return SlotTensor(self.builder, self.slots.reshape(*shape))

    def transpose(self, *axes: Any) -> SlotTensor:
        return SlotTensor(self.builder, self.slots.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> SlotTensor:
        return SlotTensor(self.builder, self.slots.swapaxes(first, second))

    def __add__(self, other: Value) -> SlotTensor:
        return self.builder.apply("add", self, other)

    def __radd__(self, other: Value) -> SlotTensor:
        return self.builder.apply("add", other, self)

    def __sub__(self, other: Value) -> SlotTensor:
        return self.builder.apply("subtract", self, other)

    def __rsub__(self, other: Value) -> SlotTensor:
        return self.builder.apply("subtract", other, self)

    def __mul__(self, other: Value) -> SlotTensor:
        return self.builder.apply("multiply", self, other)

    def __rmul__(self, other: Value) -> SlotTensor:
        return self.builder.apply("multiply", other, self)

    def __truediv__(self, other: Value) -> SlotTensor:
        return self.builder.apply("divide", self, other)

    def __rtruediv__(self, other: Value) -> SlotTensor:
        return self.builder.apply("divide", other, self)

    def __neg__(self) -> SlotTensor:
        return self.builder.apply("multiply", self, -1)


Value = SlotTensor | ArrayLike  # a run-time tensor, or known values
