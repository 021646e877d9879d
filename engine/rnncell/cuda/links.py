"""Two ways for a team's threads to get each other's values into their blocks' shared memory.

Exchanges take turns, counted modulo 4, and alternate between two buffers. A thread sends turn
n + 1 only after it has read turn n, and needs everyone's turn n + 1 before it sends turn n + 2. So
no buffer is overwritten while it is read, and one wait for each exchange is enough.
"""

from collections.abc import Callable
from typing import NamedTuple

from rnncell.cuda import instructions as gpu
from rnncell.cuda.language import Float, inlined
from rnncell.cuda.phases import ZERO, Form
from rnncell.cuda.tiling import COUNTERS, Tiling


class Seat(NamedTuple):
    """A thread's place in its team. Several lanes may hold one value, each as a `copy`."""

    row: int
    unit: int
    copy: int


class Exchange(NamedTuple):
    open: Callable[[], None]
    send: Callable[[Seat, int, Float], None]
    receive: Callable[[int], None]
    buffer: Callable[[int], int]  # where a turn's rows start in shared memory


def exchange(form: Form, tiling: Tiling) -> Exchange:
    rows, span, width = tiling.rows, tiling.span, tiling.width(form)
    threads, blocks, copies = tiling.threads, tiling.blocks, tiling.copies
    end, sends = tiling.shared_floats(form), -(-blocks // copies)

    @inlined
    def buffer(turn: int) -> int:
        return COUNTERS + (turn & 1) * rows * width

    @inlined
    def clear() -> None:
        # The padding meets weights of zero, but must be finite.
        for at in range(COUNTERS + gpu.thread(), end, threads):
            gpu.store_shared(at, ZERO)
        gpu.synchronize_block()

    def block_send(seat: Seat, turn: int, value: Float) -> None:
        gpu.store_shared(buffer(turn) + seat.row * width + seat.unit, value)

    def block_receive(turn: int) -> None:
        gpu.synchronize_block()

    def cluster_open() -> None:
        if gpu.thread() == 0:
            gpu.open_counter(0)
            gpu.open_counter(2)
        clear()
        gpu.synchronize_cluster()

    def cluster_send(seat: Seat, turn: int, value: Float) -> None:
        at = buffer(turn) + seat.row * width + seat.unit
        for each in range(sends):
            to = each * copies + seat.copy
            if blocks % copies == 0 or to < blocks:
                gpu.store_remote(to, at, value, 2 * (turn & 1))

    def cluster_receive(turn: int) -> None:
        if gpu.thread() == 0:
            gpu.expect(2 * (turn & 1), 4 * rows * span)
        while not gpu.has_ended(2 * (turn & 1), turn >> 1):
            pass

    if tiling.link == "block":
        return Exchange(clear, inlined(block_send), inlined(block_receive), buffer)
    return Exchange(inlined(cluster_open), inlined(cluster_send), inlined(cluster_receive), buffer)
