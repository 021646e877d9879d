"""What the passes need of a GPU, real or simulated."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.tiling import Limits

Array = Any  # in the machine's memory, and C-contiguous


class StridedMatrices(NamedTuple):
    """A matrix for each direction, somewhere in an array. Distances count floats."""

    array: Array
    stride: int  # from one row to the next
    direction_stride: int


class Launch(Protocol):
    def __call__(self, grid: tuple[int, int, int], arguments: tuple[Any, ...], /) -> None: ...


class Machine(Protocol):
    limits: Limits
    arrays: Any  # the module that makes its arrays: CuPy, or numpy

    def current(self) -> AbstractContextManager[Any]:
        """Makes this thread use the machine, and turns its failures into ours."""

    def holds(self, value: object) -> bool:
        """Whether this is an array in the machine's memory."""

    def view(self, name: str, value: object) -> Array:
        """A caller's array on the machine, as one of `arrays`. Our work will wait for theirs."""

    def adopt(self, name: str, value: object) -> Array:
        """The same as C-contiguous float32, copied only if need be. It needs no `current`."""

    def has_loaded(self, kernel: KernelSpec) -> bool: ...

    def upload(self, array: Any) -> Array: ...

    def keep(self, array: Any) -> Array:
        """Upload weights, which the calls of all threads will share."""

    def download(self, array: Array) -> Any: ...

    def load(self, kernel: KernelSpec) -> Launch: ...

    def clusters(self, kernel: KernelSpec) -> int:
        """How many of the kernel's clusters can run at the same time."""

    def multiply(self, a: StridedMatrices, b: Array, out: Array, depth: int, exact: bool) -> None:
        """out[d] = a[d] @ b[d].T over the first `depth` values of each row.

        Unless `exact`, the operands may be rounded to 11 significant bits.
        """
