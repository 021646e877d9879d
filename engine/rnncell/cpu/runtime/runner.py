"""The one crossing: from Python's arrays to a program's lanes, chains and ops."""

from rnncell.cpu.emit import system
from rnncell.cpu.emit.arrays import Addresses
from rnncell.cpu.emit.intrinsics import struct_at, words_at
from rnncell.cpu.emit.jit import Entry, Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.runtime.call_state import (
    BAD_LENGTH,
    NEEDS_WORKERS,
    OK,
    SHARE_UNIT,
    Call,
    Chain,
    Lane,
    key_of,
    length_of,
    shares_of,
)
from rnncell.cpu.runtime.pool import disband, enlist, round_trip, share, sought

# The first slots of a call's tensors. The rest are for programs to assign.
PROGRAM_SLOT, TEAM_SLOT, SCRATCH_SLOT, LENGTHS_SLOT = range(4)
CALL_BYTES = 128  # scratch starts with the `Call`, and its keys follow
_USUAL_TRIP_NS = 170  # to a worker and back: what SHARE_UNIT of work repays


class Program(Struct):
    """The head of an image of structs, a `Lane` first, of which each lane links its own copy.

    The links are a word, a slot and the bytes per lane, for each word that is an address.
    """

    image: int  # this and `links` count bytes from the head
    image_words: int
    links: int
    link_count: int
    copy: int  # where in scratch the first lane's copy goes
    lane_bytes: int
    lanes: int
    turns: int  # parts of the batch that each lane takes, one after another
    threads: int
    alone: int  # bytes to a program that is better when the team is not to be had, or 0
    run_lane: int


@inlined
def _longer_than(lane: Lane, step: int) -> int:
    """How many of the lane's rows are."""
    low, high = 0, lane.rows
    while low < high:
        middle = (low + high) >> 1
        if length_of(lane, middle) > step:
            low = middle + 1
        else:
            high = middle
    return low


@Kernel
def run_chain(chains: list[int], threads: int, part: int, parts: int) -> None:
    """Take every run that is left or, of a relay's leg, the next one."""
    chain = struct_at(Chain, chains[part])
    lane, starts, ops, backward = chain.lane, chain.starts, chain.ops, chain.backward
    steps = 1 if chain.pooled else length_of(lane, 0)
    all_rows, shortest = lane.rows, 1 if chain.pooled else length_of(lane, lane.rows - 1)
    chain.threads = threads
    if backward:
        chain.first_step = steps
        for row in range(all_rows):
            chain.first_row += 1 if chain.pooled else length_of(lane, row)

    def rows_at(step: int) -> int:
        return all_rows if step < shortest else _longer_than(lane, step)

    while True:
        first = last = chain.first_step if backward else chain.first_step + chain.steps
        rows = 0
        while first > 0 if backward else last < steps:
            more = rows_at(first - 1 if backward else last)
            if rows + more > chain.capacity:
                break
            rows += more
            if backward:
                first -= 1
            else:
                last += 1
        row = -rows_at(first - 1)
        for step in range(first - 1, last):
            starts[step - first + 1] = row
            row += rows_at(step)
        starts[last - first + 1] = starts[last - first + 2] = rows

        if chain.is_leg:  # so that rows which advance take turns between two places
            chain.first_row = chain.capacity - chain.first_row
        else:
            chain.first_row += -rows if backward else chain.rows
        chain.earlier_rows = chain.rows
        chain.later_rows = rows_at(last) if last < steps else 0
        chain.first_step, chain.steps, chain.rows = first, last - first, rows
        chain.closing = first == 0 if backward else last == steps

        index = 0
        while ops[index]:
            shares = shares_of(chain, rows, ops[index + 2])
            share(lane.call.team, threads, ops[index], ops[index + 1], 0, shares)
            index += 3
        chain.opening = False
        if chain.closing or chain.is_leg:
            return


@Kernel
def run_lane(job: Call, _: int, part: int, parts: int) -> None:
    """A stage is (task, the number of chains that run side by side, those chains); 0 ends them."""
    program, tensors = struct_at(Program, job.program), words_at(job.tensors)
    address = tensors[SCRATCH_SLOT] + program.copy + part * program.lane_bytes
    copy, lane, pitch = words_at(address), struct_at(Lane, address), parts * program.turns
    image, links = words_at(job.program + program.image), words_at(job.program + program.links)
    for first in range(part * program.turns, min((part + 1) * program.turns, job.batch)):
        for index in range(program.image_words):
            copy[index] = image[index]
        for index in range(0, 3 * program.link_count, 3):
            copy[links[index]] += tensors[links[index + 1]] + part * links[index + 2]
        lane.keys, lane.pitch = words_at(job.keys + 8 * first), pitch
        lane.rows = (job.batch - first + pitch - 1) // pitch
        stages, index = lane.stages, 0
        while stages[index]:
            task, count, chains = stages[index], stages[index + 1], stages[index + 2]
            share(job.team, job.threads, task, chains, job.threads if count == 1 else 1, count)
            index += 3


@inlined
def _sort_rows(keys: list[int], lengths: list[int], batch: int, steps: int) -> bool:
    """Shell's sort, as it needs no memory. False if a length is out of range."""
    for row in range(batch):
        length = lengths[row]
        if length < 0 or length > steps:
            return False
        keys[row] = key_of(length, row)
    gap = batch
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for index in range(gap, batch):
            key, place = keys[index], index
            while place >= gap and keys[place - gap] < key:
                keys[place] = keys[place - gap]
                place -= gap
            keys[place] = key
    return True


@Entry
def execute(addresses: Addresses, steps: int, extent: int, batch: int) -> int:
    tensors = words_at(addresses)
    job = struct_at(Call, tensors[SCRATCH_SLOT])
    job.program, job.tensors, job.team = tensors[PROGRAM_SLOT], addresses, tensors[TEAM_SLOT]
    job.steps, job.extent, job.batch, job.status = steps, extent, batch, OK
    job.keys = tensors[SCRATCH_SLOT] + CALL_BYTES
    keys, lengths = words_at(job.keys), tensors[LENGTHS_SLOT]
    if lengths and not _sort_rows(keys, words_at(lengths), batch, steps):
        return BAD_LENGTH

    program, workers = struct_at(Program, job.program), 0
    if program.threads > 1:
        if sought(job.team) < program.threads - 1:
            return NEEDS_WORKERS
        workers = enlist(job.team, program.threads - 1)
        if workers == 0 and program.alone:
            job.program += program.alone
            program = struct_at(Program, job.program)
    lanes = program.lanes
    if not lengths:
        row = 0  # each lane gets neighbouring rows, so that lanes write to different cache lines
        for first in range(lanes * program.turns):
            for index in range(first, batch, lanes * program.turns):
                keys[index] = key_of(steps, row)
                row += 1

    mode = system.float_mode()
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    job.threads = workers + 1 if lanes == 1 else 1
    trip = round_trip(job.team) or _USUAL_TRIP_NS
    job.least_share = SHARE_UNIT * max(trip, _USUAL_TRIP_NS // 3) // _USUAL_TRIP_NS
    share(job.team, workers + 1, program.run_lane, tensors[SCRATCH_SLOT], 0, lanes)
    system.set_float_mode(mode)
    if workers:
        disband(job.team, workers)
    return job.status
