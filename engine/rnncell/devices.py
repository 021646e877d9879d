"""Where a cell runs. Everything that differs by device is behind `Backend`."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

from rnncell.cpu.passes import Passes
from rnncell.cpu.planning.needs import Needs
from rnncell.errors import TensorError, UnsupportedError
from rnncell.model.descriptor import Descriptor
from rnncell.model.weights.native import Weights
from rnncell.results import Result

Feature = Literal["backward", "streams"]


class Backend(Protocol):
    """One descriptor's passes on one device."""

    def require(self, feature: Feature) -> None: ...
    def compile(self, backward: bool) -> None: ...
    def load_cached(self, backward: bool) -> bool: ...
    def is_compiled(self, backward: bool) -> bool: ...
    def needs(self, steps: int, batch: int, threads: int) -> Needs: ...

    @property
    def work(self) -> int:
        """The multiply-adds of one row at one step."""

    @property
    def packed_nbytes(self) -> int: ...

    def pack(self, weights: Weights) -> Any:
        """What `forward` takes first. It keeps `.weights`."""

    def forward(
        self,
        packed: Any,
        threads: int,
        x: Any,
        h0: Any,
        c0: Any,
        lengths: Any,
        attention: Any,
        train: bool,
        gates: bool | list[str],
    ) -> Result: ...


def backend_type(descriptor: Descriptor, device: str) -> Callable[[Descriptor], Backend]:
    """Refuses a device that is absent, or that cannot run such a cell."""
    if not isinstance(descriptor, Descriptor):
        raise TensorError(f"expected a Descriptor, got {type(descriptor).__name__}")
    if device == "cpu":
        return Passes
    if device == "cuda":
        from rnncell import cuda

        return cuda.backend_type(descriptor)
    raise UnsupportedError(f"device must be 'cpu' or 'cuda', got {device!r}")
