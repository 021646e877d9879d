"""The thread pool: workers that take parts of a task from the calling thread.

A *task* is a `Kernel` of the form `task(argument, index, part, parts)`. `argument` is a word or a
struct, and `index` is one more word for the task's own use. Parts may run on any thread and in any
order, so one must never wait for another.

Python calls `POOL.start(threads)`, and passes `POOL.memory` among a call's arrays. Compiled code
then calls `run_on_pool`. A call with many tasks does `acquire` once, `run_parts` for each, and
`release`. One call holds the pool at a time, and others run on their own thread alone.
"""

import atexit
import contextlib
import ctypes
import os
import threading

import numpy as np

from rnncell.cpu.emit import system
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import inlined
from rnncell.cpu.emit.structs import compare_and_swap, struct_at, view
from rnncell.cpu.runtime.alignment import aligned
from rnncell.cpu.runtime.mailboxes import (
    FLAGS_OFFSET,
    IDLE,
    PINGED,
    POSTED,
    TAKEN,
    THREAD_BYTES,
    Mailbox,
    PoolState,
    WorkerFlags,
    flags_of,
    mailbox_of,
)
from rnncell.cpu.runtime.threads import MAX_THREADS
from rnncell.cpu.runtime.worker import dismiss, serve, wake

KERNELS = frozenset({serve, dismiss})  # what `POOL.start` would have to compile

_REMEASURE_NS = 1_000_000
_TRIPS = 4
_LONGEST_TRIP_NS = 2_000  # a worker that takes longer to answer is not running
_SPINS_BEFORE_YIELD = 4096


@inlined
def acquire(pool: int, wanted: int) -> int:
    """Wake up to `wanted` workers, and say how many. Unless that is 0, `release` must follow."""
    state = struct_at(PoolState, pool)
    if not compare_and_swap(state, "held", 0, 1):
        return 0
    workers = 0
    while workers < min(wanted, state.workers):
        flags = flags_of(pool, workers + 1)
        if flags.resting:
            break
        flags.callers_core = system.current_core()
        flags.wanted = 1
        wake(flags)
        workers += 1
    if workers == 0:
        state.held = 0
    return workers


@inlined
def _measure_round_trip(state: PoolState, mailbox: Mailbox) -> None:
    """It is ten times longer between cores that share no cache, and threads move between cores."""
    began = system.nanoseconds()
    for _ in range(_TRIPS):
        mailbox.state = PINGED
        while mailbox.state == PINGED:
            is_late = system.nanoseconds() - began > _TRIPS * _LONGEST_TRIP_NS
            if is_late and compare_and_swap(mailbox, "state", PINGED, IDLE):
                return
    state.round_trip_ns = (system.nanoseconds() - began) // _TRIPS


@inlined
def release(pool: int, workers: int) -> None:
    state = struct_at(PoolState, pool)
    now = system.nanoseconds()
    if now - state.measured_at > _REMEASURE_NS:
        state.measured_at = now
        _measure_round_trip(state, mailbox_of(pool, workers))
    for worker in range(1, workers + 1):
        flags_of(pool, worker).wanted = 0
    state.held = 0


@inlined
def _take_back(mailbox: Mailbox) -> bool:
    # Look first: even a swap that fails would take the cache line from the worker.
    return mailbox.state == POSTED and compare_and_swap(mailbox, "state", POSTED, IDLE)


@inlined
def _wait_until_done(mailbox: Mailbox) -> None:
    spins = 0
    while mailbox.state == TAKEN:
        system.pause()
        spins += 1
        if spins % _SPINS_BEFORE_YIELD == 0:
            system.yield_core()  # the worker may be waiting for this very core


@inlined
def run_parts(pool: int, threads: int, task: int, argument: int, index: int, parts: int) -> None:
    """Run every part of a task, on this thread and `threads` - 1 workers that it has acquired.

    Part n is offered to worker n. This thread runs part 0, and then all that nobody has claimed.
    """
    offered = min(parts, threads)
    for part in range(1, offered):
        mailbox = mailbox_of(pool, part)
        mailbox.task = task
        mailbox.argument = argument
        mailbox.index = index
        mailbox.part = part
        mailbox.parts = parts
        mailbox.state = POSTED
    call(task, argument, index, 0, parts)
    for part in range(1, parts):
        if part >= offered or _take_back(mailbox_of(pool, part)):
            call(task, argument, index, part, parts)
    for part in range(1, offered):
        _wait_until_done(mailbox_of(pool, part))


@inlined
def run_on_pool(pool: int, threads: int, task: int, argument: int, index: int) -> None:
    """Run a task in the kernels' float mode, in one part for each thread that is to be had."""
    workers = acquire(pool, threads - 1) if threads > 1 else 0
    mode = system.float_mode()
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    run_parts(pool, workers + 1, task, argument, index, workers + 1)
    system.set_float_mode(mode)
    if workers:
        release(pool, workers)


def _new_semaphore() -> int:
    """One of CPython's locks, already held, so that the first wait for it blocks."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    lock: int = allocate()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
    return lock


class ThreadPool:
    """The workers' memory and their threads, which start when a call first wants them."""

    def __init__(self) -> None:
        nbytes = MAX_THREADS * THREAD_BYTES
        self.memory = aligned(np.empty(nbytes + THREAD_BYTES, np.uint8), THREAD_BYTES)[:nbytes]
        self._state = view(PoolState, self.memory)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._dismiss_all)

    def _reset(self) -> None:
        self.memory[:] = 0
        self._workers: dict[int, threading.Thread] = {}
        self._most_threads = 1  # that `start` was asked for
        self._starting = threading.Lock()

    def start(self, threads: int) -> None:
        """Start workers until there are `threads` with the caller. A second time costs little."""
        if threads <= self._most_threads:
            return
        with self._starting:
            # Where the system allows no more threads, calls run with fewer.
            with contextlib.suppress(RuntimeError):
                for worker in range(len(self._workers) + 1, threads):
                    self._start_worker(worker)
            self._state.requested = max(self._state.requested, threads - 1)
            self._most_threads = max(self._most_threads, threads)

    def _start_worker(self, worker: int) -> None:
        flags = view(WorkerFlags, self.memory[worker * THREAD_BYTES + FLAGS_OFFSET :])
        flags.semaphore = _new_semaphore()
        thread = threading.Thread(
            target=serve.run,
            args=(self.memory.ctypes.data, worker),
            name=f"rnncell-{worker}",
            daemon=True,
        )
        thread.start()
        self._workers[worker] = thread
        self._state.workers = worker

    @property
    def parts_done(self) -> int:
        """How many parts the workers have run, as opposed to the callers."""
        mailboxes = (view(Mailbox, self.memory[n * THREAD_BYTES :]) for n in [*self._workers])
        return sum(int(mailbox.parts_done) for mailbox in mailboxes)

    def _dismiss_all(self) -> None:
        """No worker may be running compiled code when the interpreter frees it."""
        for worker, thread in self._workers.items():
            dismiss.run(self.memory.ctypes.data, worker)
            thread.join()


POOL = ThreadPool()
