"""The life of one of the pool's workers. `mailboxes.py` has the table of its states."""

from rnncell.cpu.emit import system
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Entry, inlined
from rnncell.cpu.emit.structs import compare_and_swap
from rnncell.cpu.runtime.mailboxes import (
    IDLE,
    PINGED,
    POSTED,
    TAKEN,
    Mailbox,
    WorkerFlags,
    flags_of,
    mailbox_of,
)

_POLLS = 64  # looks at the mailbox for each look at the clock
_SPIN_NS = 200_000  # how long a worker waits for the next call before it sleeps
_YIELD_NS = 100_000  # how often it offers its core to others, at a moment when it holds no part
_CROWDED_NS = 500_000  # if they keep the core this long, the worker is in the way, and rests
_CROWDED_AGAIN_NS = 10_000_000  # if that happens this soon after a rest, the next is twice as long
_SHORTEST_REST_US = 2_000
_LONGEST_REST_US = 128_000


@inlined
def poll(mailbox: Mailbox) -> bool:
    """Watch the mailbox for a moment, and answer pings. True if a part came and was run."""
    for _ in range(_POLLS):
        state = mailbox.state
        if state == POSTED and compare_and_swap(mailbox, "state", POSTED, TAKEN):
            call(mailbox.task, mailbox.argument, mailbox.index, mailbox.part, mailbox.parts)
            mailbox.parts_done += 1
            mailbox.state = IDLE
            return True
        if state == PINGED:
            compare_and_swap(mailbox, "state", PINGED, IDLE)
        system.pause()
    return False


@inlined
def _sleep(flags: WorkerFlags) -> None:
    compare_and_swap(flags, "asleep", 0, 1)  # unlike a store, it comes before the loads below
    is_called = flags.wanted or flags.dismissed
    if is_called and compare_and_swap(flags, "asleep", 1, 0):
        return
    system.wait_for(flags.semaphore)


@inlined
def wake(flags: WorkerFlags) -> None:
    if compare_and_swap(flags, "asleep", 1, 0):
        system.signal(flags.semaphore)


@inlined
def _avoid_callers_core(flags: WorkerFlags) -> None:
    """Linux may wake a worker on its caller's core, although another is idle.

    There the worker would yield and rest, so it would never be waiting when the load is balanced.
    """
    core = system.current_core()
    if flags.wanted and core >= 0 and core == flags.callers_core:
        system.leave_core(core)


@Entry
def serve(pool: int, worker: int) -> None:
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    mailbox = mailbox_of(pool, worker)
    flags = flags_of(pool, worker)
    needed_at = yielded_at = rested_at = system.nanoseconds()
    rest_us = _SHORTEST_REST_US
    while not flags.dismissed:
        _avoid_callers_core(flags)
        ran_a_part = poll(mailbox)
        now = system.nanoseconds()
        if ran_a_part or flags.wanted:
            needed_at = now

        if now - needed_at > _SPIN_NS:
            _sleep(flags)
            needed_at = yielded_at = system.nanoseconds()
        elif now - yielded_at > _YIELD_NS:
            system.yield_core()
            yielded_at = system.nanoseconds()
            if yielded_at - now > _CROWDED_NS:
                again = now - rested_at < _CROWDED_AGAIN_NS
                rest_us = min(2 * rest_us, _LONGEST_REST_US) if again else _SHORTEST_REST_US
                flags.resting = 1
                system.sleep(rest_us)
                flags.resting = 0
                yielded_at = rested_at = system.nanoseconds()


@Entry
def dismiss(pool: int, worker: int) -> None:
    flags = flags_of(pool, worker)
    flags.dismissed = 1
    wake(flags)
