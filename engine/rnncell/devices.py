"""Where a cell runs. Everything that differs by device is behind `Backend`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy import ndarray

from rnncell.errors import TensorError, UnsupportedError
from rnncell.model.calls.arguments import CallChecker, Converters, Tensors
from rnncell.model.calls.shapes import ShapeFinder
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import Shape, tensor_table
from rnncell.model.weights.native import Weights
from rnncell.results import Result, Shortcut

if TYPE_CHECKING:
    from rnncell.cpu.binding import Binding

Feature = Literal["backward", "streams"]


class DeviceWeights(Protocol):
    """One set of weights, in the form that a device's kernels read."""

    @property
    def weights(self) -> Weights: ...


class ForwardPlan(Protocol):
    """A forward pass of one size."""

    def run(self, packed: Any, x: Any, inputs: Tensors, gates: tuple[str, ...]) -> Result:
        """`packed` is from the same back end. `inputs` holds the others that were given.

        Types and shapes have been checked. The values of lengths and ids have not.
        """

    def shortcut(self) -> Shortcut | None:
        """A quicker way for calls with nothing but x and the states, if the device has one."""


class Backend(Protocol):
    """One descriptor's passes on one device."""

    @property
    def converters(self) -> Converters: ...

    @property
    def work(self) -> int:
        """The multiply-adds of one row at one step."""

    @property
    def packed_nbytes(self) -> int: ...

    def require(self, feature: Feature) -> None: ...
    def compile(self, backward: bool) -> None: ...
    def load_cached(self, backward: bool) -> bool: ...
    def is_compiled(self, backward: bool) -> bool: ...
    def pack(self, weights: Weights) -> DeviceWeights: ...

    def plan(self, call: CallChecker, threads: int, train: bool, observe: bool) -> ForwardPlan:
        """`observe` says that per-step activations will be asked for."""

    def binding(
        self, steps: int, batch: int, threads: int, weights: Callable[[], Any], train: bool
    ) -> Binding:
        """`weights` gives the cell's current ones."""


def backend_type(descriptor: Descriptor, device: str) -> Callable[[Descriptor], Backend]:
    """Refuses a device that is absent, or that cannot run such a cell.

    A back end is imported only here, since it brings its compiler with it.
    """
    if not isinstance(descriptor, Descriptor):
        raise TensorError(f"expected a Descriptor, got {type(descriptor).__name__}")
    if device == "cpu":
        from rnncell.cpu.passes import CpuBackend

        return CpuBackend
    if device == "cuda":
        from rnncell import cuda

        return cuda.backend_type(descriptor)
    raise UnsupportedError(f"device must be 'cpu' or 'cuda', got {device!r}")


def precompile(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> None:
    """Compile every kernel that such a cell needs, or load it from the disk cache."""
    backend_type(descriptor, device)(descriptor).compile(backward)


def load_cached(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> bool:
    """Load such a cell's CPU kernels from the disk cache, without compiling. True if it has all."""
    return backend_type(descriptor, device)(descriptor).load_cached(backward)


def is_compiled(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> bool:
    """Whether this process has every kernel that such a cell needs."""
    return backend_type(descriptor, device)(descriptor).is_compiled(backward)


class CheckedBackend:
    """The one way into a back end's forward: it checks the arguments, and keeps the plans."""

    def __init__(
        self, new_backend: Callable[[Descriptor], Backend], descriptor: Descriptor
    ) -> None:
        self.backend = new_backend(descriptor)
        x = tensor_table(descriptor)["x"]
        self._x_dtype = np.dtype(x.dtype)
        self._convert_x = self.backend.converters.of(x)
        self._plan = lru_cache(512)(partial(_plan, self.backend, ShapeFinder(descriptor)))
        self.shortcut = lru_cache(512)(partial(_shortcut, self._plan))

    def forward(
        self,
        packed: DeviceWeights,
        threads: int,
        x: Any,
        inputs: Tensors,
        train: bool = False,
        gates: tuple[str, ...] = (),
    ) -> Result:
        if not (type(x) is ndarray and x.dtype is self._x_dtype and x.flags.carray):
            x = self._convert_x("x", x)
        checker, plan = self._plan(x.shape, threads, train, gates != ())
        if inputs or checker.required:
            checker.check_inputs(inputs)
        return plan.run(packed, x, inputs, gates)

    def plan(self, x_shape: Shape, threads: int) -> ForwardPlan:
        """Of a plain forward, for a caller who makes the arrays and so needs no checks."""
        return self._plan(x_shape, threads, False, False)[1]


def _plan(
    backend: Backend, finder: ShapeFinder, x_shape: Shape, threads: int, train: bool, observe: bool
) -> tuple[CallChecker, ForwardPlan]:
    checker = CallChecker(finder, backend.converters, x_shape)
    return checker, backend.plan(checker, threads, train, observe)


def _shortcut(
    plan_of: Callable[..., tuple[CallChecker, ForwardPlan]], x_shape: Shape, threads: int
) -> Shortcut | None:
    checker, plan = plan_of(x_shape, threads, False, False)
    return None if checker.required else plan.shortcut()
