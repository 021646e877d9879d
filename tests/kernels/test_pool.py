"""Any kernel's parts run on the pool: each exactly once, and some of them on the workers."""

import os

import numpy as np
import pytest

from rnncell.cpu.emit import system
from rnncell.cpu.emit.arrays import Addresses
from rnncell.cpu.emit.jit import Entry, Kernel
from rnncell.cpu.emit.structs import Atomic, Struct, struct_at, words_at
from rnncell.cpu.runtime.pool import POOL, run_on_pool
from tests.engine.workers import until_workers_help

PATIENCE_NS = 5_000_000
RAISED_EXCEPTIONS = 0b111111  # x86 keeps these flags beside the mode, and any arithmetic sets them


class PartRecord(Struct):
    runs: Atomic
    parts: int
    float_mode: int
    overlapped: int  # the last part ran while this one did


RECORD_BYTES = 32


@Kernel
def note_part(records: int, patience_ns: int, part: int, parts: int) -> None:
    record = struct_at(PartRecord, records + part * RECORD_BYTES)
    record.parts = parts
    record.float_mode = system.float_mode() & ~RAISED_EXCEPTIONS
    record.runs += 1
    last = struct_at(PartRecord, records + (parts - 1) * RECORD_BYTES)
    if part == 0:  # a worker gets some time to come, but is never relied on
        deadline = system.nanoseconds() + patience_ns
        while not last.runs and system.nanoseconds() < deadline:
            system.yield_core()
        record.overlapped = parts > 1 and last.runs


@Entry
def note_parts(arrays: Addresses, threads: int, task: int, patience_ns: int) -> int:
    """Returns whether the caller's float mode is as before."""
    addresses = words_at(arrays)
    mode = system.float_mode()
    run_on_pool(addresses[0], threads, task, addresses[1], patience_ns)
    return system.float_mode() == mode


def run(threads, patience_ns):
    """Checks a call, and says whether two parts ran at the same time."""
    records = np.zeros((threads + 1, RECORD_BYTES // 8), np.int64)
    POOL.start(threads)
    assert note_parts.run((POOL.memory, records), threads, note_part.address, patience_ns)
    runs, parts, float_modes, overlapped = records.T
    count = parts[0]
    assert 1 <= count <= threads
    assert runs.tolist() == [1] * count + [0] * (threads + 1 - count)
    assert (parts[:count] == count).all()
    assert (float_modes[:count] == system.KERNEL_FLOAT_MODE).all()
    return bool(overlapped[0])


def test_one_thread_does_without_the_workers():
    before = POOL.parts_done
    assert not run(1, PATIENCE_NS)
    assert POOL.parts_done == before


def test_a_worker_runs_its_part_beside_the_callers():
    assert any(run(2, PATIENCE_NS) for _ in range(2000))


@pytest.mark.parametrize("threads", [2, 5])
def test_a_part_runs_once_when_the_caller_and_a_worker_race_for_it(threads):
    for _ in until_workers_help():
        for patience_ns in range(0, 3000, 3):
            run(threads, patience_ns)


@Entry
def leave_this_core() -> int:
    """Returns whether the thread is then on another."""
    core = system.current_core()
    system.leave_core(core)
    return system.current_core() != core


@pytest.mark.parametrize("count", [1, 2])
def test_a_thread_leaves_its_core_only_for_one_that_its_affinity_allows(count):
    before = os.sched_getaffinity(0)
    allowed = set(sorted(before)[:count])
    os.sched_setaffinity(0, allowed)
    try:
        moves = sum(leave_this_core.run() for _ in range(20))
        assert os.sched_getaffinity(0) == allowed
    finally:
        os.sched_setaffinity(0, before)
    assert moves > 10 if len(allowed) > 1 else moves == 0  # the system may move it back at once
