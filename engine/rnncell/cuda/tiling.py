"""How the resident kernel spreads a cell over threads and thread blocks.

A cluster is the thread blocks that together hold a copy of the recurrent weights. It may be a
single block, which needs no support for clusters from the GPU.
"""

import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rnncell.cuda.spec import CellSpec, PhaseShape, ceil_div

COUNTERS = 4  # floats at the start of shared memory, for the cluster's two counters
_MOST_SUMS = 32  # of a thread; the compiler does not unroll loops over many more


class Limits(NamedTuple):
    """What a GPU offers."""

    processors: int
    cluster_blocks: int  # the most blocks in a cluster
    shared_bytes: int  # of a block
    warp: int = 32
    threads: int = 256  # of a block
    registers: int = 200  # of a thread's 255, those that may hold weights and sums


class Tiling(NamedTuple):
    """A product's depth is split among neighbouring threads, which then add up their sums.

    Those threads work on the same units and rows. Each ends up with one unit of one row.
    """

    splits: int  # the threads that share a sum
    units: int  # that they work on
    rows: int  # of the batch, that a cluster runs at a time
    threads: int  # in a block
    blocks: int  # in a cluster

    @property
    def scope(self) -> Literal["block", "cluster"]:
        """How far a thread's values must travel."""
        return "block" if self.blocks == 1 else "cluster"

    @property
    def padded_units(self) -> int:
        """The units that a cluster covers."""
        return self.blocks * self.threads // self.splits * self.units

    @property
    def copies(self) -> int:
        """How many threads end up with the same unit of the same row."""
        return self.splits // (self.units * self.rows)

    def quads(self, phase: PhaseShape) -> int:
        """A thread's share of the depth, in groups of four floats."""
        return ceil_div(phase.depth, 4 * self.splits)

    def width(self, spec: CellSpec) -> int:
        """The floats of a row in shared memory."""
        depths = [4 * self.splits * self.quads(phase) for phase in spec.phases]
        return ceil_div(max(self.padded_units, *depths), 4) * 4

    def shared_floats(self, spec: CellSpec) -> int:
        """The counters, and two buffers of rows."""
        return COUNTERS + 2 * self.rows * self.width(spec)

    def registers(self, spec: CellSpec) -> int:
        """Those that hold a thread's weights."""
        return sum(4 * self.units * phase.gates * self.quads(phase) for phase in spec.phases)


def tilings(spec: CellSpec, limits: Limits) -> Iterator[Tiling]:
    """All that fit the GPU."""
    widest = max(phase.units for phase in spec.phases)
    all_splits = [1 << level for level in range(limits.warp.bit_length())]
    block_sizes = limits.threads, limits.threads // 2
    choices = itertools.product(all_splits, (1, 2, 4), (1, 2, 4, 8), block_sizes)
    for splits, units, rows, block_size in choices:
        cluster_threads = ceil_div(widest, units) * splits
        blocks = ceil_div(cluster_threads, block_size)
        threads = ceil_div(cluster_threads, blocks * limits.warp) * limits.warp
        tiling = Tiling(splits, units, rows, threads, blocks)
        sums = units * rows * spec.gates
        if (
            units * rows <= splits
            and sums <= _MOST_SUMS
            and tiling.registers(spec) + sums <= limits.registers
            and blocks <= limits.cluster_blocks
            and 4 * tiling.shared_floats(spec) <= limits.shared_bytes
        ):
            yield tiling
