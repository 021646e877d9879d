"""The thread team: workers that take parts of a task from the calling thread.

The caller posts a part in each worker's mailbox, does its own, and takes back whatever no worker
has claimed, so it never waits for a thread that is asleep or has no core. One call leads the team
at a time; others run alone.
"""

import atexit
import ctypes
import os
import threading

import numpy as np

from rnncell.cpu.emit import system
from rnncell.cpu.emit.intrinsics import call, words_at
from rnncell.cpu.emit.jit import Entry, inlined
from rnncell.cpu.runtime.threads import MAX_THREADS

_BOX_BYTES = 256  # two pairs of cache lines: the prefetcher fetches lines in pairs
# A mailbox's words. Box 0 describes the team.
_STATE, _TASK, _OP, _INDEX, _PART, _PARTS = range(6)
_WANTED, _ASLEEP, _RESTING, _DISMISSED, _LOCK = range(16, 21)
_LED, _WORKERS, _SOUGHT = range(3)  # the system may have refused some of the workers sought
_ROUND_TRIP, _MEASURED = range(3, 5)
_IDLE, _POSTED, _TAKEN, _PINGED = range(4)

_SPIN_NS = 200_000  # how long a worker waits for the next call before it sleeps
_OFFER_NS = 100_000  # how often it offers its core to others, at a moment when it holds no part
_CROWDED_NS = 500_000  # if they keep the core this long, the worker would only be in the way ...
_REST_US = 2_000, 128_000  # ... so it stays out, for longer each time
_REMEASURE_NS = 1_000_000
_TRIPS = 4
_LONGEST_TRIP_NS = 2_000  # a worker that takes longer to answer is not running


@inlined
def enlist(team: int, wanted: int) -> int:
    """Take the lead if it is free, wake up to `wanted` workers, and say how many there are."""
    if not system.exchange(team + 8 * _LED, 0, 1):
        return 0
    workers = 0
    while workers < min(wanted, words_at(team)[_WORKERS]):
        address = team + (workers + 1) * _BOX_BYTES
        box = words_at(address)
        if system.acquire(address + 8 * _RESTING):
            break
        box[_WANTED] = 1
        if system.exchange(address + 8 * _ASLEEP, 1, 0):
            system.signal(box[_LOCK])
        workers += 1
    if workers == 0:
        system.release(team + 8 * _LED, 0)
    return workers


@inlined
def round_trip(team: int) -> int:
    """Nanoseconds for a word to reach a worker and come back; 0 until that is known.

    It is ten times longer between cores that share no cache, and threads move between cores.
    """
    return words_at(team)[_ROUND_TRIP]


@inlined
def _measure(team: int, address: int) -> None:
    began = system.nanoseconds()
    for _ in range(_TRIPS):
        system.release(address, _PINGED)
        while system.acquire(address) == _PINGED:
            late = system.nanoseconds() - began > _TRIPS * _LONGEST_TRIP_NS
            if late and system.exchange(address, _PINGED, _IDLE):
                return
    words_at(team)[_ROUND_TRIP] = (system.nanoseconds() - began) // _TRIPS


@inlined
def disband(team: int, workers: int) -> None:
    now, head = system.nanoseconds(), words_at(team)
    if now - head[_MEASURED] > _REMEASURE_NS:
        head[_MEASURED] = now
        _measure(team, team + workers * _BOX_BYTES)
    for worker in range(1, workers + 1):
        words_at(team + worker * _BOX_BYTES)[_WANTED] = 0
    system.release(team + 8 * _LED, 0)


@inlined
def sought(team: int) -> int:
    return words_at(team)[_SOUGHT]


@inlined
def share(team: int, threads: int, task: int, op: int, index: int, parts: int) -> None:
    """Run task(op, index, part, parts) for each part, on this thread and threads - 1 workers."""
    posted = min(parts, threads)
    for part in range(1, posted):
        address = team + part * _BOX_BYTES
        box = words_at(address)
        box[_TASK], box[_OP], box[_INDEX], box[_PART], box[_PARTS] = task, op, index, part, parts
        system.release(address, _POSTED)
    call(task, op, index, 0, parts)
    for part in range(1, parts):
        address = team + part * _BOX_BYTES
        if part >= posted or (
            system.acquire(address) == _POSTED and system.exchange(address, _POSTED, _IDLE)
        ):
            call(task, op, index, part, parts)
    for part in range(1, posted):
        spins = 0
        while system.acquire(team + part * _BOX_BYTES) == _TAKEN:
            system.pause()
            spins += 1
            if spins & 4095 == 0:
                system.give_way()  # the worker may be waiting for this very core


@Entry
def serve(address: int) -> None:
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    box = words_at(address)
    needed = offered = rested = system.nanoseconds()
    rest = _REST_US[0]
    while not system.acquire(address + 8 * _DISMISSED):
        for _ in range(64):
            state = system.acquire(address)
            if state == _POSTED and system.exchange(address, _POSTED, _TAKEN):
                call(box[_TASK], box[_OP], box[_INDEX], box[_PART], box[_PARTS])
                system.release(address, _IDLE)
                needed = 0
                break
            if state == _PINGED:
                system.exchange(address, _PINGED, _IDLE)
            system.pause()
        now = system.nanoseconds()
        if needed == 0 or system.acquire(address + 8 * _WANTED):
            needed = now
        if now - needed > _SPIN_NS:
            system.exchange(address + 8 * _ASLEEP, 0, 1)
            called = system.acquire(address + 8 * _WANTED) | system.acquire(
                address + 8 * _DISMISSED
            )
            if not (called and system.exchange(address + 8 * _ASLEEP, 1, 0)):
                system.wait_for(box[_LOCK])
            needed = offered = system.nanoseconds()
        elif now - offered > _OFFER_NS:
            system.give_way()
            offered = system.nanoseconds()
            if offered - now > _CROWDED_NS:
                again = now - rested < 20 * _CROWDED_NS
                rest = min(2 * rest, _REST_US[1]) if again else _REST_US[0]
                system.release(address + 8 * _RESTING, 1)
                system.nap(rest)
                system.release(address + 8 * _RESTING, 0)
                offered = rested = system.nanoseconds()


@Entry
def dismiss(address: int) -> None:
    system.exchange(address + 8 * _DISMISSED, 0, 1)
    if system.exchange(address + 8 * _ASLEEP, 1, 0):
        system.signal(words_at(address)[_LOCK])


class Team:
    """The workers' memory and their threads, which start when a call first wants them."""

    def __init__(self) -> None:
        raw = np.zeros((MAX_THREADS + 1) * _BOX_BYTES, np.uint8)
        self.memory = raw[-raw.ctypes.data % _BOX_BYTES :][: MAX_THREADS * _BOX_BYTES]
        self._boxes = self.memory.view(np.int64).reshape(MAX_THREADS, -1)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._dismiss_all)

    def _reset(self) -> None:
        self._boxes[:] = 0
        self._threads: list[threading.Thread] = []
        self._hiring = threading.Lock()

    def hire(self, threads: int) -> None:
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        with self._hiring:
            while (worker := len(self._threads) + 1) < threads:
                box = self._boxes[worker]
                box[_LOCK] = lock = allocate()
                ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)
                name, args = f"rnncell-{worker}", (box.ctypes.data,)
                thread = threading.Thread(None, serve.run, name, args, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # no more threads are allowed; calls run with fewer
                    break
                self._threads.append(thread)
                self._boxes[0, _WORKERS] = worker
            self._boxes[0, _SOUGHT] = max(self._boxes[0, _SOUGHT], threads - 1)

    def _dismiss_all(self) -> None:
        """No worker may be running compiled code when the interpreter frees it."""
        for worker, thread in enumerate(self._threads, 1):
            dismiss.run(self._boxes[worker].ctypes.data)
            thread.join()


TEAM = Team()
