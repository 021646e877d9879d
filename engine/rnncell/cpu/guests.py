"""Runs a call on another library's threads, in place of the pool's workers.

Such a library's idle threads spin, on the very cores that our workers would need. So each of them
becomes a *guest*: for the length of one call, it takes a worker's seat in a pool of the caller's.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from rnncell.cpu.emit import system
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Atomic, Struct, compare_and_swap, struct_at, view
from rnncell.cpu.runtime.alignment import Bytes, allocate
from rnncell.cpu.runtime.mailboxes import FLAGS_OFFSET, THREAD_BYTES, PoolState, mailbox_of
from rnncell.cpu.runtime.threads import MAX_THREADS
from rnncell.cpu.runtime.worker import poll
from rnncell.kernel_cache import digest_files

# `lender(function, argument)` calls the C function `void function(void *argument)` on each of its
# threads but the caller's. Leaving the block waits for them to return.
Lender = Callable[[int, int], AbstractContextManager[None]]


class _Seats(Struct):
    """It lies where the caller's flags would, which it has none of."""

    taken: Atomic
    call_is_over: Atomic


class _CFunction(Kernel):
    options: ClassVar = {**Kernel.options, "no_cfunc_wrapper": False}

    @cached_property
    def address(self) -> int:
        compiled = self.compile()
        name = compiled.fndesc.llvm_cfunc_wrapper_name
        return int(compiled.library.get_pointer_to_function(name))


def _visit(pool: int) -> None:
    seats = struct_at(_Seats, pool + FLAGS_OFFSET)
    seat = 1
    while not compare_and_swap(seats, "taken", seat - 1, seat):
        seat += 1
    if seat > struct_at(PoolState, pool).workers:
        return
    mode = system.float_mode()
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    while not seats.call_is_over:
        poll(mailbox_of(pool, seat))
    system.set_float_mode(mode)


_VISIT = _CFunction(_visit, "visit_pool", digest_files([Path(__file__)]))


class _GuestPool:
    def __init__(self) -> None:
        self._memory = allocate(MAX_THREADS * THREAD_BYTES)
        self._memory[:] = 0
        self._state = view(PoolState, self._memory)
        self._state.requested = MAX_THREADS  # so that no call asks for workers to be started
        self._seats = view(_Seats, self._memory[FLAGS_OFFSET:])

    @contextmanager
    def filled(self, lender: Lender, threads: int) -> Iterator[Bytes]:
        """The pool's memory. A guest that comes late, or never, leaves its parts to the caller."""
        self._state.workers = threads - 1
        self._seats.taken = 0
        self._seats.call_is_over = 0
        with lender(_VISIT.address, self._memory.ctypes.data):
            try:
                yield self._memory
            finally:
                self._seats.call_is_over = 1


class _Host(threading.local):
    """Each calling thread has its own."""

    lender: Lender | None = None
    pool: _GuestPool | None = None

    @contextmanager
    def borrowing(self, lender: Lender | None) -> Iterator[None]:
        """In this block, calls that want several threads run on the lender's, if there is one."""
        self.lender = lender
        try:
            yield
        finally:
            self.lender = None

    def guests(self, lender: Lender, threads: int) -> AbstractContextManager[Bytes]:
        self.pool = self.pool or _GuestPool()
        return self.pool.filled(lender, threads)


HOST = _Host()
