"""What the passes return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numpy.typing import NDArray

from rnncell.errors import StateError
from rnncell.model.calls.arguments import CallChecker
from rnncell.model.descriptor import Descriptor
from rnncell.model.number_types import Floats
from rnncell.model.tensors import INPUT_GRADIENTS
from rnncell.model.weights.native import Naming, Weights, relaid
from rnncell.model.weights.torch_names import Transpose


@dataclass(slots=True, eq=False)
class Gradients:
    dx: Floats | None
    dh0: Floats | None
    dc0: Floats | None
    dattention: Floats | None
    native: dict[str, Floats] | None = field(repr=False)  # of the weights, in their layouts
    of: Weights = field(repr=False)
    transpose: Transpose = field(repr=False)  # the device's way to PyTorch's shapes

    @property
    def data(self) -> dict[str, Floats]:
        """The gradients of the inputs that were taken, under names such as `dx`."""
        gradients = {name: getattr(self, name) for name in INPUT_GRADIENTS}
        return {name: array for name, array in gradients.items() if array is not None}

    def weights(self, naming: Naming = "native") -> dict[str, Floats]:
        """The weights' gradients, with the names and shapes of `Cell.weights(naming)`."""
        if self.native is None:
            raise StateError("backward of kind 'data' takes no gradients of the weights")
        if naming == "native":
            return dict(self.native)
        descriptor = self.of.descriptor
        plain = self.native
        if descriptor.weight_format != "ck":
            plain = relaid(plain, descriptor, descriptor.replace(weight_format="ck"))
        return self.of.renamed_gradients(plain, naming, self.transpose)


class Tape(Protocol):
    """What a training forward leaves for its backward."""

    @property
    def descriptor(self) -> Descriptor: ...

    @property
    def checker(self) -> CallChecker: ...

    def backward(
        self, upstream: Mapping[str, Floats], kind: str, earlier: dict[str, Floats] | None
    ) -> Gradients:
        """`upstream` holds the checked gradients of outputs. The weights' add to `earlier`."""


@dataclass(slots=True, eq=False)
class Result:
    """`out` is `y` itself where the cell has no output layers."""

    y: NDArray[Any]
    out: NDArray[Any]
    h_n: Floats
    c_n: Floats | None
    gates: dict[str, Floats] | None = None
    tape: Tape | None = field(default=None, repr=False)


# A forward of (weights, x, h0, c0) for one shape of x. It gives None for what it cannot take.
Shortcut = Callable[[Any, Any, Any, Any], Result | None]
