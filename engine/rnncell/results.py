"""What the passes return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from rnncell.errors import StateError
from rnncell.model.number_types import Floats
from rnncell.model.weights.native import Naming, Weights, relaid

if TYPE_CHECKING:
    from rnncell.cpu.passes import Tape


@dataclass(slots=True, eq=False)
class Result:
    """`out` is `y` itself where the cell has no output layers."""

    y: NDArray[Any]
    out: NDArray[Any]
    h_n: Floats
    c_n: Floats | None
    gates: dict[str, Floats] | None = None
    tape: "Tape | None" = field(default=None, repr=False)


@dataclass(slots=True, eq=False)
class Gradients:
    dx: Floats | None
    dh0: Floats | None
    dc0: Floats | None
    dattention: Floats | None
    native: dict[str, Floats] | None = field(repr=False)  # of the weights, in their layouts
    of: Weights = field(repr=False)

    def weights(self, naming: Naming = "native") -> dict[str, Floats]:
        """The weights' gradients, with the names and shapes of `Cell.weights(naming)`."""
        if self.native is None:
            raise StateError("backward of kind 'data' takes no gradients of the weights")
        if naming == "native":
            return dict(self.native)
        descriptor, plain = self.of.descriptor, self.native
        if descriptor.weight_format != "ck":
            plain = relaid(plain, descriptor, descriptor.replace(weight_format="ck"))
        return self.of.renamed_gradients(plain, naming)
