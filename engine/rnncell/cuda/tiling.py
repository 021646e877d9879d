"""How the resident kernel spreads a cell over threads and blocks."""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rnncell.cuda.phases import Form, Product

COUNTERS = 4  # floats at the start of shared memory, for the cluster's two counters
_MOST_SUMS = 32  # of a thread; the compiler does not unroll loops over many more


class Limits(NamedTuple):
    """What a GPU offers."""

    processors: int
    cluster: int  # the most blocks in one
    shared_bytes: int  # of a block
    warp: int = 32
    threads: int = 256
    registers: int = 200  # of a thread's 255, those that may hold weights and sums


class Tiling(NamedTuple):
    """`lanes` threads share the sums of `units` units for `rows` rows. Each holds a slice of the
    depth, and ends up with one unit of one row. A team of `blocks` blocks covers all units.
    """

    lanes: int
    units: int
    rows: int
    threads: int
    blocks: int

    @property
    def link(self) -> Literal["block", "cluster"]:
        """What a team's threads pass their values through."""
        return "block" if self.blocks == 1 else "cluster"

    @property
    def span(self) -> int:
        """The units of a team, padding included."""
        return self.blocks * self.threads // self.lanes * self.units

    @property
    def copies(self) -> int:
        """How many lanes end up with the same unit of the same row."""
        return self.lanes // (self.units * self.rows)

    def quads(self, product: Product) -> int:
        """A lane's slice of the depth, in fours."""
        return -(-product.depth // (4 * self.lanes))

    def width(self, form: Form) -> int:
        """Of a row in shared memory."""
        depths = (4 * self.lanes * self.quads(product) for product in form.products)
        return -(-max(self.span, *depths) // 4) * 4

    def shared_floats(self, form: Form) -> int:
        return COUNTERS + 2 * self.rows * self.width(form)

    def registers(self, form: Form) -> int:
        """Those that hold a thread's weights."""
        return sum(4 * self.units * each.gates * self.quads(each) for each in form.products)


def tilings(form: Form, limits: Limits) -> Iterator[Tiling]:
    """All whose teams fit one block or one cluster."""
    widest = max(product.units for product in form.products)
    all_lanes = [1 << level for level in range(limits.warp.bit_length())]
    block_sizes = limits.threads, limits.threads // 2
    for lanes, units, rows, most in itertools.product(
        all_lanes, (1, 2, 4), (1, 2, 4, 8), block_sizes
    ):
        needed = -(-widest // units) * lanes
        blocks = -(-needed // most)
        threads = -(-needed // (blocks * limits.warp)) * limits.warp
        tiling = Tiling(lanes, units, rows, threads, blocks)
        if (
            units * rows <= lanes
            and units * rows * form.gates <= _MOST_SUMS
            and tiling.registers(form) + rows * units * form.gates <= limits.registers
            and blocks <= limits.cluster
            and 4 * tiling.shared_floats(form) <= limits.shared_bytes
        ):
            yield tiling
