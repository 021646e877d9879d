"""Three ways for a team's threads to get each other's values into their blocks' shared memory.

Exchanges take turns, counted modulo 4, and alternate between two buffers. A thread sends turn
n + 1 only after it has read turn n, and needs everyone's turn n + 1 before it sends turn n + 2. So
no buffer is overwritten while it is read, and one wait for each exchange is enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rnncell.cuda import instructions as gpu
from rnncell.cuda.language import Float, Pointer, inlined, registers
from rnncell.cuda.phases import ZERO, Form
from rnncell.cuda.tiling import COUNTERS, Tiling

_IN_FLIGHT = 4  # a thread's loads from the mailbox, at most


class Exchange(NamedTuple):
    """`post` is the team's first slot in the mailbox. A unit's lanes all send, each as a `copy`."""

    open: Callable[[], None]
    send: Callable[[Pointer, int, int, int, int, int, Float], None]
    receive: Callable[[Pointer, int, int], None]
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

    def block_send(
        _: Pointer, post: int, turn: int, row: int, unit: int, copy: int, v: Float
    ) -> None:
        gpu.store_shared(buffer(turn) + row * width + unit, v)

    def block_receive(_: Pointer, post: int, turn: int) -> None:
        gpu.synchronize_block()

    def cluster_open() -> None:
        if gpu.thread() == 0:
            gpu.open_counter(0)
            gpu.open_counter(2)
        clear()
        gpu.synchronize_cluster()

    def cluster_send(
        _: Pointer, post: int, turn: int, row: int, unit: int, copy: int, v: Float
    ) -> None:
        for each in range(sends):
            to = each * copies + copy
            if blocks % copies == 0 or to < blocks:
                gpu.store_remote(to, buffer(turn) + row * width + unit, v, 2 * (turn & 1))

    def cluster_receive(_: Pointer, post: int, turn: int) -> None:
        if gpu.thread() == 0:
            gpu.expect(2 * (turn & 1), 4 * rows * span)
        while not gpu.has_ended(2 * (turn & 1), turn >> 1):
            pass

    # A value travels through global memory with its turn as a tag, so it needs no fence or flag.

    def mailbox_send(
        mailbox: Pointer, post: int, turn: int, row: int, unit: int, copy: int, v: Float
    ) -> None:
        if copy == 0:
            gpu.post(
                mailbox, post + ((turn & 1) * rows + row) * span + unit, v, np.float32(turn + 1)
            )

    def mailbox_receive(mailbox: Pointer, post: int, turn: int) -> None:
        tag, values = np.float32(turn + 1), registers(held)
        first = post + (turn & 1) * rows * span
        for start in range(0, pairs, in_flight * threads):
            waiting = True
            while waiting:
                waiting = False
                for each in range(in_flight):
                    slot = 2 * min(start + each * threads + gpu.thread(), pairs - 1)
                    values[2 * each], one, values[2 * each + 1], other = gpu.peek(
                        mailbox, first + slot
                    )
                    waiting |= (one != tag) | (other != tag)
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
