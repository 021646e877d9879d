"""The loops over a call's runs and frames, which divide them among threads and forms."""

from typing import NamedTuple

from rnncell.cpu.emit.arrays import Addresses
from rnncell.cpu.emit.host import LANES
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Entry, Kernel, inlined
from rnncell.cpu.emit.structs import Struct, struct_at, tuples_at, words_at
from rnncell.cpu.runtime.call_state import CANCELLED, OK, CancelFlag, portion
from rnncell.cpu.runtime.pool import run_on_pool
from rnncell.cpu.slots.kernels.interpreter import SOURCES


class TensorSource(NamedTuple):
    """Where one of the program's inputs or outputs lies among a call's arrays."""

    array: int
    offset: int
    nbytes: int  # in each run and frame; or -1 for a state, whose rows all frames share


class ThreadMemory(NamedTuple):
    group: int  # see `InterpreterState`
    members: int  # room for the numbers of a group's runs
    narrow_arena: int
    wide_arena: int


class SlotCall(Struct):
    """One crossing into compiled code. Only one call at a time may use it."""

    interpret: int
    task: int
    pool: int
    narrow_code: int
    narrow_weights: int
    wide_code: int
    wide_weights: int
    least_wide: int  # the fewest runs that are faster as a group than one by one
    tensor_count: int
    memories: int  # a `ThreadMemory` for each thread

    # What changes from call to call.
    arrays: int
    sources: int  # a `TensorSource` for each tensor
    runs: int
    frames: int
    lengths: int  # the address of each run's count of frames, or 0
    state_stride: int
    cancel_flag: int
    status: int


@inlined
def _fill_lane(state: SlotCall, memory: ThreadMemory, lane: int, run: int, frame: int) -> None:
    addresses = words_at(memory.group + 8)
    for tensor in range(state.tensor_count):
        source = tuples_at(TensorSource, state.sources)[tensor]
        address = words_at(state.arrays)[source.array] + source.offset
        if source.nbytes < 0:
            address += run * state.state_stride
        else:
            address += (frame * state.runs + run) * source.nbytes
        addresses[tensor * LANES + lane] = address


@inlined
def _is_cancelled(state: SlotCall) -> bool:
    if state.cancel_flag and struct_at(CancelFlag, state.cancel_flag).is_set:
        state.status = CANCELLED
        return True
    return False


@inlined
def _run_frame(state: SlotCall, memory: ThreadMemory, first: int, last: int, frame: int) -> int:
    """Run one frame of at most a group of runs. Returns how many of them have that frame."""
    members = words_at(memory.members)
    count = 0
    for run in range(first, last):
        if state.lengths == 0 or frame < words_at(state.lengths)[run]:
            members[count] = run
            count += 1

    if count >= state.least_wide:
        # Spare lanes repeat the last run, so they write what it writes.
        for lane in range(LANES):
            _fill_lane(state, memory, lane, members[min(lane, count - 1)], frame)
        words_at(memory.group)[0] = count
        call(state.interpret, state.wide_code, memory.wide_arena, state.wide_weights, memory.group)
        return count

    words_at(memory.group)[0] = 1
    for member in range(count):
        _fill_lane(state, memory, 0, members[member], frame)
        code, weights = state.narrow_code, state.narrow_weights
        call(state.interpret, code, memory.narrow_arena, weights, memory.group)
    return count


def _run_share(state: SlotCall, _: int, part: int, parts: int) -> None:
    """One thread's runs, a group at a time, so that a group's states stay in its caches."""
    memory = tuples_at(ThreadMemory, state.memories)[part]
    unit = LANES if state.runs >= parts * LANES else 1  # threads take whole groups if all get one
    first_unit, last_unit = portion((state.runs + unit - 1) // unit, part, parts)
    end = min(last_unit * unit, state.runs)
    for first in range(first_unit * unit, end, LANES):
        for frame in range(state.frames):
            if _is_cancelled(state):
                return
            if _run_frame(state, memory, first, min(first + LANES, end), frame) == 0:
                break


def _run_call(
    arrays: Addresses,
    address: int,
    sources: int,
    runs: int,
    frames: int,
    state_stride: int,
    threads: int,
    cancel_flag: int,
    lengths: int,
) -> int:
    state = struct_at(SlotCall, address)
    state.arrays = arrays
    state.sources = sources
    state.runs = runs
    state.frames = frames
    state.lengths = words_at(arrays)[lengths] if lengths else 0
    state.state_stride = state_stride
    state.cancel_flag = cancel_flag
    state.status = OK
    run_on_pool(state.pool, threads, state.task, address, 0)
    return state.status


run_share = Kernel(_run_share, "run_share", SOURCES)
run_call = Entry(_run_call, "run_call", SOURCES)
