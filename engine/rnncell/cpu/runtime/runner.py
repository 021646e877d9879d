"""The one crossing: from Python's arrays to a program's shards and time loops."""

from typing import NamedTuple

from rnncell.cpu.emit import system
from rnncell.cpu.emit.arrays import Addresses, Object, is_like
from rnncell.cpu.emit.jit import Entry, EntryWithGil, Kernel, inlined
from rnncell.cpu.emit.structs import Struct, count_of, struct_at, tuples_at, words_at
from rnncell.cpu.runtime.call_state import (
    BAD_LENGTH,
    NEEDS_WORKERS,
    OK,
    UNITS_IN_GRAIN,
    CallState,
    Shard,
    key_of,
)
from rnncell.cpu.runtime.mailboxes import PoolState
from rnncell.cpu.runtime.pool import acquire, release, run_parts

# The first of a call's arrays. The rest are for programs to assign.
PROGRAM_BASE, POOL_BASE, SCRATCH_BASE, LENGTHS_BASE = range(4)
CALL_BYTES = 128  # scratch starts with the `CallState`, and its keys follow
_USUAL_TRIP_NS = 170  # to a worker and back: what one grain of work repays


class ProgramHeader(Struct):
    """The start of a program. Its image is a heap of structs, with a `Shard` first.

    Each shard copies the image into its own scratch, and relocates the addresses in the copy.
    """

    image: int  # bytes from the header
    image_words: int
    relocations: int  # bytes from the header
    relocation_count: int
    copy: int  # where in scratch the first shard's copy goes
    shard_bytes: int  # from one shard's scratch to the next's
    shards: int
    batch_tiles: int  # parts of its rows that a shard takes one after another
    threads: int
    fallback: int  # bytes to a program that is better without workers, or 0
    run_shard: int


class Relocation(NamedTuple):
    """A word of the image that holds an offset into one of the call's arrays, its base."""

    word: int
    base: int
    shard_bytes: int  # to add for each shard


@inlined
def _link(call: CallState, address: int, shard: int) -> None:
    """Put a fresh copy of the image at this address."""
    program = struct_at(ProgramHeader, call.program)
    image = words_at(call.program + program.image)
    copy = words_at(address)
    for index in range(program.image_words):
        copy[index] = image[index]

    tensors = words_at(call.tensors)
    relocations = tuples_at(Relocation, call.program + program.relocations)
    for index in range(program.relocation_count):
        relocation = relocations[index]
        copy[relocation.word] += tensors[relocation.base] + shard * relocation.shard_bytes


@Kernel
def run_shard(call: CallState, _: int, part: int, parts: int) -> None:
    """Take one shard through the network, a batch tile at a time.

    The sorted rows are dealt round the tiles of all shards, so each gets long and short ones.
    """
    program = struct_at(ProgramHeader, call.program)
    address = words_at(call.tensors)[SCRATCH_BASE] + program.copy + part * program.shard_bytes
    shard = struct_at(Shard, address)
    all_tiles = parts * program.batch_tiles
    first_tile = part * program.batch_tiles
    for tile in range(first_tile, min(first_tile + program.batch_tiles, call.batch)):
        _link(call, address, part)
        shard.keys = words_at(call.keys + 8 * tile)
        shard.pitch = all_tiles
        shard.rows = (call.batch - tile + all_tiles - 1) // all_tiles
        for index in range(count_of(shard.levels)):
            level = shard.levels[index]
            threads_each = call.threads if level.parts == 1 else 1
            run_parts(
                call.pool, call.threads, level.task, level.argument, threads_each, level.parts
            )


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
            key = keys[index]
            place = index
            while place >= gap and keys[place - gap] < key:
                keys[place] = keys[place - gap]
                place -= gap
            keys[place] = key
    return True


@inlined
def _deal_equal_rows(keys: list[int], batch: int, steps: int, tiles: int) -> None:
    """Give each batch tile neighbouring rows, so that shards write to different cache lines."""
    row = 0
    for tile in range(tiles):
        for index in range(tile, batch, tiles):
            keys[index] = key_of(steps, row)
            row += 1


@inlined
def _grain(pool: PoolState) -> int:
    """The units of work that are worth a thread, at the workers' present distance."""
    trip_ns = pool.round_trip_ns or _USUAL_TRIP_NS
    return UNITS_IN_GRAIN * max(trip_ns, _USUAL_TRIP_NS // 3) // _USUAL_TRIP_NS


@EntryWithGil
def are_ready(x: Object, x_form: Object, h0: Object, h_n: Object, c0: Object, c_n: Object) -> int:
    """Whether `execute` can read these inputs as they are. Python takes seven times as long."""
    return is_like(x, x_form) and is_like(h0, h_n) and is_like(c0, c_n)


@Entry
def execute(addresses: Addresses, steps: int, extent: int, batch: int, cancel_flag: int) -> int:
    """Run the program that is the first array, and return its status."""
    tensors = words_at(addresses)
    scratch = tensors[SCRATCH_BASE]
    call = struct_at(CallState, scratch)
    call.program = tensors[PROGRAM_BASE]
    call.tensors = addresses
    call.steps = steps
    call.extent = extent
    call.batch = batch
    call.pool = tensors[POOL_BASE]
    call.status = OK
    call.keys = scratch + CALL_BYTES
    call.cancel_flag = cancel_flag

    lengths = tensors[LENGTHS_BASE]
    if lengths and not _sort_rows(words_at(call.keys), words_at(lengths), batch, steps):
        return BAD_LENGTH

    pool = struct_at(PoolState, call.pool)
    program = struct_at(ProgramHeader, call.program)
    workers = 0
    if program.threads > 1:
        if pool.requested < program.threads - 1:
            return NEEDS_WORKERS
        workers = acquire(call.pool, program.threads - 1)
        if workers == 0 and program.fallback:
            call.program += program.fallback
            program = struct_at(ProgramHeader, call.program)
    call.threads = workers + 1 if program.shards == 1 else 1
    call.grain = _grain(pool)
    if not lengths:
        _deal_equal_rows(words_at(call.keys), batch, steps, program.shards * program.batch_tiles)

    mode = system.float_mode()
    system.set_float_mode(system.KERNEL_FLOAT_MODE)
    run_parts(call.pool, workers + 1, program.run_shard, scratch, 0, program.shards)
    system.set_float_mode(mode)
    if workers:
        release(call.pool, workers)
    return call.status
