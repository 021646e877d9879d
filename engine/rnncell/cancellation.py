"""Stopping the engine's calls from another thread."""

import ctypes
import threading
from typing import Self


class Cancellation:
    """Covers the engine calls that a thread makes within `with cancellation:`.

    After `cancel()`, a covered forward or backward stops at its next time tile, on all of its
    threads, and raises `CancelledError`. So does every later one. Several threads may use one
    cancellation, and where blocks are nested, any of their cancellations stops the call.
    """

    def __init__(self) -> None:
        self._cancelled = False
        self._blocks: set[_Block] = set()  # that it covers now, on any thread

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """Any thread may call this, at any time. It does not wait for the calls to stop."""
        # `__enter__` takes these two steps in the other order, so no lock is needed.
        self._cancelled = True
        for block in self._blocks.copy():
            block.flag.value = 1

    def __enter__(self) -> Self:
        block = _Block(self, this_thread.block)
        for cancellation in block.cancellations:
            cancellation._blocks.add(block)
            if cancellation.cancelled:
                block.flag.value = 1
        this_thread.move_to(block)
        return self

    def __exit__(self, *_: object) -> None:
        block = this_thread.block
        assert block, "a cancellation must be left on the thread that entered it"
        this_thread.move_to(block.outer)
        for cancellation in block.cancellations:
            cancellation._blocks.discard(block)


class _Block:
    """One `with` block, and the word that compiled code watches within it."""

    def __init__(self, cancellation: Cancellation, outer: _Block | None) -> None:
        self.outer = outer
        self.cancellations: list[Cancellation] = [cancellation]
        if outer:
            self.cancellations += outer.cancellations
        self.flag = ctypes.c_int64(0)


class _ThreadScope(threading.local):
    """The innermost block that a thread is in."""

    block: _Block | None = None
    flag_address = 0  # of the block's flag, which is not zero once its calls are to stop

    def move_to(self, block: _Block | None) -> None:
        self.block = block
        self.flag_address = ctypes.addressof(block.flag) if block else 0


this_thread = _ThreadScope()
