"""What every layer of a network can do."""

from rnncell.cpu.kernels.product.panels import Matrix
from rnncell.cpu.planning.loop_builder import TimeLoopBuilder
from rnncell.cpu.planning.memory import Address, GradientSum
from rnncell.cpu.planning.scheduling.pipeline_cut import Section
from rnncell.cpu.planning.slices import TensorSlice
from rnncell.cpu.runtime.alignment import padded
from rnncell.cpu.runtime.call_state import Rows


class LayerNode:
    """Makes rows of `width` floats out of the rows before it."""

    has_weights = False
    matrices: tuple[Matrix, ...] = ()

    def __init__(self, name: str, width: int) -> None:
        self.name = name
        self.width = width

    @property
    def work(self) -> int:
        """Multiply-adds in one row."""
        return sum(matrix.depth * matrix.columns for matrix in self.matrices)

    @property
    def sections(self) -> list[Section]:
        """Its parts, before each of which a pipeline may be cut."""
        return [Section(self.work)]

    def output(self, loop: TimeLoopBuilder, source: Rows) -> Rows:
        """Where the result lies; in training, the same place in both passes."""
        return loop.kept(self.name, self.width)

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        raise NotImplementedError

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        """Take the output's gradient. If `pass_on`, return the source's."""
        raise NotImplementedError


class TapNode(LayerNode):
    """Gives the caller a copy of the rows on their way."""

    def __init__(self, tensor: TensorSlice) -> None:
        super().__init__("tap", tensor.count)
        self.tensor = tensor

    @property
    def sections(self) -> list[Section]:
        """None: a cut here would drop the initial state, which an empty row's pooling reads."""
        return []

    def output(self, loop: TimeLoopBuilder, source: Rows) -> Rows:
        return source

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        loop.write(self.tensor, source)

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        return gradient


def gradient_rows(
    loop: TimeLoopBuilder,
    region: str,
    weight: str,
    rows: int,
    gates: int,
    units: int,
    flip: bool = False,
) -> Rows:
    """Where the gradient of a (rows, gates * units) weight, or of its `flip`, is summed."""
    plane = 4 * padded(units)
    sums = loop.rows(f"d{region}", gates * padded(units), count=rows)
    assert isinstance(sums.address, Address)
    axes = [(rows, sums.stride), (gates, plane), (units, 4)]
    if flip:
        axes.reverse()
    shape, strides = zip(*axes, strict=True)
    loop.context.gradients.append(GradientSum(weight, sums.address, shape, strides))
    return sums
