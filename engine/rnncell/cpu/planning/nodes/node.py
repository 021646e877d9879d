"""What every link of a chain can do."""

from rnncell.cpu.planning.loop_builder import ChainBuilder
from rnncell.cpu.planning.memory import Address, Gradient, padded
from rnncell.cpu.planning.scheduling.pipeline_cut import Piece
from rnncell.cpu.planning.slices import Port
from rnncell.cpu.planning.weight_arena import Matrix
from rnncell.cpu.runtime.call_state import Rows


class Node:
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
    def pieces(self) -> list[Piece]:
        return [Piece(self.work)]

    def output(self, chain: ChainBuilder, source: Rows) -> Rows:
        """Where the result lies; in training, the same place in both passes."""
        return chain.kept(self.name, self.width)

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        raise NotImplementedError

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        """Take the output's gradient. If `pass_on`, return the source's."""
        raise NotImplementedError


class Tap(Node):
    """Gives the caller a copy of the rows on their way."""

    def __init__(self, port: Port) -> None:
        super().__init__("tap", port.count)
        self.port = port

    @property
    def pieces(self) -> list[Piece]:
        """None: a handover would drop the initial state, which an empty row's pooling reads."""
        return []

    def output(self, chain: ChainBuilder, source: Rows) -> Rows:
        return source

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        chain.write(self.port, source)

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        return gradient


def gradient_rows(
    chain: ChainBuilder,
    region: str,
    weight: str,
    rows: int,
    gates: int,
    units: int,
    flip: bool = False,
) -> Rows:
    """Where the gradient of a (rows, gates * units) weight, or of its `flip`, is summed."""
    plane = 4 * padded(units)
    sums = chain.rows(f"d{region}", gates * padded(units), count=rows)
    assert isinstance(sums.address, Address)
    axes = [(rows, sums.stride), (gates, plane), (units, 4)]
    shape, strides = zip(*(axes[::-1] if flip else axes), strict=True)
    chain.context.gradients.append(Gradient(weight, sums.address, shape, strides))
    return sums
