"""Three ways for a team's threads to get each other's values into their blocks' shared memory.

Exchanges take turns, counted modulo 4, and alternate between two buffers. A thread sends turn
n + 1 only after it has read turn n, and needs everyone's turn n + 1 before it sends turn n + 2. So
no buffer is overwritten while it is read, and one wait for each exchange is enough.
"""

from collections.abc import Callable
from typing import NamedTuple

from rnncell.cuda import instructions as gpu
from rnncell.cuda.language import Float, Pointer, inlined, registers
from rnncell.cuda.phases import ZERO, Form
from rnncell.cuda.tiling import COUNTERS, Tiling

_IN_FLIGHT = 4  # a thread's loads from the mailbox, at most


class Seat(NamedTuple):
    """A thread's place in its team. Several lanes may hold one value, each as a `copy`."""

    row: int
    unit: int
    copy: int
    mailbox: Pointer
    first_slot: int  # the team's


class Exchange(NamedTuple):
    open: Callable[[], None]
    send: Callable[[Seat, int, Float], None]
    receive: Callable[[Seat, int], None]
    buffer: Callable[[int], int]  # where a turn's rows start in shared memory


def exchange(form: Form, tiling: Tiling) -> Exchange:
    rows, span, width = tiling.rows, tiling.span, tiling.width(form)
    threads, blocks, copies = tiling.threads, tiling.blocks, tiling.copies
    end, pairs = tiling.shared_floats(form), rows * span // 2
    in_flight = min(_IN_FLIGHT, -(-pairs // threads))
    held, sends = 2 * in_flight, -(-blocks // copies)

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

    def block_receive(seat: Seat, turn: int) -> None:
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

    def cluster_receive(seat: Seat, turn: int) -> None:
        if gpu.thread() == 0:
            gpu.expect(2 * (turn & 1), 4 * rows * span)
        while not gpu.has_ended(2 * (turn & 1), turn >> 1):
            pass

    # A value travels through global memory with its turn as a tag, so it needs no fence or flag.

    def mailbox_send(seat: Seat, turn: int, value: Float) -> None:
        if seat.copy == 0:
            slot = seat.first_slot + ((turn & 1) * rows + seat.row) * span + seat.unit
            gpu.post(seat.mailbox, slot, value, Float(turn + 1))

    def mailbox_receive(seat: Seat, turn: int) -> None:
        tag, values = Float(turn + 1), registers(held)
        first = seat.first_slot + (turn & 1) * rows * span
        for start in range(0, pairs, in_flight * threads):
            waiting = True
            while waiting:
                waiting = False
                for each in range(in_flight):
                    slot = 2 * min(start + each * threads + gpu.thread(), pairs - 1)
                    a, a_tag, b, b_tag = gpu.peek(seat.mailbox, first + slot)
                    values[2 * each], values[2 * each + 1] = a, b
                    waiting |= (a_tag != tag) | (b_tag != tag)
                waiting = gpu.warp_waits(waiting) != 0
            for each in range(in_flight):
                slot = 2 * min(start + each * threads + gpu.thread(), pairs - 1)
                at = buffer(turn) + slot + slot // span * (width - span)
                gpu.store_shared(at, values[2 * each])
                gpu.store_shared(at + 1, values[2 * each + 1])
        gpu.synchronize_block()

    links = {
        "block": (clear, inlined(block_send), inlined(block_receive)),
        "cluster": (inlined(cluster_open), inlined(cluster_send), inlined(cluster_receive)),
        "mailbox": (clear, inlined(mailbox_send), inlined(mailbox_receive)),
    }
    return Exchange(*links[tiling.link], buffer)
