"""What the passes need of a GPU, real or simulated."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rnncell.cuda.compiler import Kernel
from rnncell.cuda.tiling import Limits

Array = Any  # in the machine's memory, and C-contiguous


class Rows(NamedTuple):
    """A matrix for each direction, somewhere in an array. Distances count floats."""

    array: Array
    stride: int  # from one row to the next
    direction_stride: int


class Launch(Protocol):
    def __call__(self, grid: tuple[int, int, int], arguments: tuple[Any, ...], /) -> None: ...


class Machine(Protocol):
    limits: Limits
    arrays: Any  # numpy, or its likeness for this machine's memory

    def current(self) -> AbstractContextManager[Any]:
        """Makes this thread use the machine, and turns its failures into ours."""

    def holds(self, value: object) -> bool:
        """Whether this is an array in the machine's memory."""

    def view(self, name: str, value: object) -> Array:
        """An array that the machine holds, in its own type, once the work that makes it is done."""

    def adopt(self, name: str, value: object) -> Array:
        """An array that the machine holds, as it is if that is C-contiguous float32."""

    def has_loaded(self, kernel: Kernel) -> bool: ...

    def upload(self, array: Any) -> Array: ...

    def keep(self, array: Any) -> Array:
        """An upload for the calls of any thread to share."""

    def download(self, array: Array) -> Any: ...

    def load(self, kernel: Kernel) -> Launch: ...

    def teams(self, kernel: Kernel) -> int:
        """How many of the kernel's teams can run at the same time."""

    def multiply(self, a: Rows, b: Array, out: Array, depth: int, exact: bool) -> None:
        """out[d] = a[d] @ b[d].T over the first `depth` values of each row.

        Unless `exact`, the operands may be rounded to 11 significant bits.
        """
