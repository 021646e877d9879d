"""After each phase, every block of a cluster gets the values of all units into its shared memory.

That is an all-gather. The rounds are numbered modulo 4, and alternate between two buffers. A thread
sends in round n + 1 only after it has read round n, and it needs everyone's round n + 1 before it
sends in round n + 2. So no buffer is overwritten while it is read, and one wait a round is enough.
"""

from collections.abc import Callable
from typing import NamedTuple

from rnncell.cuda.emit import instructions as gpu
from rnncell.cuda.emit.language import Float, inlined
from rnncell.cuda.kernels.phases import ZERO
from rnncell.cuda.spec import CellSpec, ceil_div
from rnncell.cuda.tiling import COUNTERS, Tiling


class Sender(NamedTuple):
    """Which value a thread holds. Several threads may hold the same one, each as a `copy`."""

    row: int  # among those that the cluster is running
    unit: int
    copy: int


class AllGather(NamedTuple):
    """The functions that a kernel calls. All but `start` take the round's number."""

    start: Callable[[], None]
    send: Callable[[Sender, int, Float], None]
    receive: Callable[[int], None]
    buffer: Callable[[int], int]  # where a round's rows start in shared memory


def all_gather(spec: CellSpec, tiling: Tiling) -> AllGather:
    # Compiled functions can close over numbers, but not over these tuples.
    rows = tiling.rows
    threads = tiling.threads
    blocks = tiling.blocks
    copies = tiling.copies
    width = tiling.width(spec)
    shared_floats = tiling.shared_floats(spec)
    sends = ceil_div(blocks, copies)  # the copies of a value share out the blocks that need it
    round_bytes = 4 * rows * tiling.padded_units

    @inlined
    def buffer(round_: int) -> int:
        return COUNTERS + (round_ & 1) * rows * width

    @inlined
    def counter(round_: int) -> int:
        return 2 * (round_ & 1)

    @inlined
    def clear() -> None:
        # The padding meets weights of zero, but must be finite.
        for at in range(COUNTERS + gpu.thread(), shared_floats, threads):
            gpu.store_shared(at, ZERO)
        gpu.synchronize_block()

    def block_send(sender: Sender, round_: int, value: Float) -> None:
        gpu.store_shared(buffer(round_) + sender.row * width + sender.unit, value)

    def block_receive(round_: int) -> None:
        gpu.synchronize_block()

    def cluster_start() -> None:
        if gpu.thread() == 0:
            gpu.open_counter(counter(0))
            gpu.open_counter(counter(1))
        clear()
        gpu.synchronize_cluster()

    def cluster_send(sender: Sender, round_: int, value: Float) -> None:
        at = buffer(round_) + sender.row * width + sender.unit
        for index in range(sends):
            rank = index * copies + sender.copy
            if blocks % copies == 0 or rank < blocks:
                gpu.store_remote(rank, at, value, counter(round_))

    def cluster_receive(round_: int) -> None:
        if gpu.thread() == 0:
            gpu.expect(counter(round_), round_bytes)
        while not gpu.has_ended(counter(round_), round_ >> 1):
            pass

    if tiling.scope == "block":
        return AllGather(clear, inlined(block_send), inlined(block_receive), buffer)
    return AllGather(
        inlined(cluster_start), inlined(cluster_send), inlined(cluster_receive), buffer
    )
