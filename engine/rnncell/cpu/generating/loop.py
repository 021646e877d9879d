"""Steps a model, records its output, and makes that the next input."""

import math
from pathlib import Path
from typing import NamedTuple

from rnncell.cpu.emit.arrays import Addresses, Float32Pointer, Float64Pointer, Int64Pointer
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Entry, inlined
from rnncell.cpu.emit.structs import Struct, address_of, struct_at
from rnncell.cpu.generating.choosing import NO_ID, best_id, drawn_id, keep_largest, uniform
from rnncell.cpu.runtime.call_state import CancelFlag
from rnncell.kernel_cache import digest_files

# What is fed back.
VALUES, GIVEN_ID, BEST_ID, SAMPLED_ID = range(4)
# How a call of the loop ended.
GOES_ON, ALL_STOPPED, CANCELLED, FRAME_REFUSED, NOT_FINITE, ID_TOO_LARGE = range(6)

_WORDS_OF_CELL = 4  # that a cell's runner takes after its arrays; a slot program's takes 8


class LoopArrays(Struct):
    """Python passes these arrays as a tuple, in this order."""

    # The model's frames, (rows, ...). Only a cell holds its ids as integers.
    x: Float32Pointer
    x_ids: Int64Pointer
    out: Float32Pointer
    out_ids: Int64Pointer

    # The results, (steps, rows, ...), which start as zeros.
    values: Float32Pointer
    ids: Int64Pointer
    lengths: Int64Pointer
    running: Int64Pointer  # 1 for each row, until it stops

    fed_columns: Int64Pointer  # none if the model takes ids
    known_columns: Int64Pointer
    known: Float32Pointer
    stop: Int64Pointer
    seeds: Int64Pointer
    temperature: Float64Pointer  # one number
    logits: Float64Pointer  # room for one row
    heap: Float64Pointer  # room for `top_k` numbers

    # See `BoundStep`.
    addresses: Int64Pointer  # of its arrays, for even and then for odd calls
    words: Int64Pointer
    failures: Float32Pointer


class LoopSizes(NamedTuple):
    feedback: int
    steps: int
    rows: int
    x_width: int
    out_width: int
    fed_count: int
    known_count: int
    stop_count: int
    id_limit: int  # the model takes ids below this
    top_k: int  # 0 for all
    gives_probabilities: int
    cancel_flag: int

    kernel: int  # 0 if the caller steps the model
    array_count: int
    word_count: int
    failure_count: int


@inlined
def _step_model(arrays: LoopArrays, sizes: LoopSizes, turn: int) -> None:
    table = address_of(arrays.addresses) + 8 * turn * sizes.array_count
    w = arrays.words
    if sizes.word_count == _WORDS_OF_CELL:
        call(sizes.kernel, table, w[0], w[1], w[2], w[3])
    else:
        call(sizes.kernel, table, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7])


@inlined
def _chosen_id(arrays: LoopArrays, sizes: LoopSizes, step: int, row: int) -> int:
    if sizes.feedback == GIVEN_ID:
        return int(arrays.out_ids[row]) if address_of(arrays.out_ids) else int(arrays.out[row])
    count = sizes.out_width
    best = best_id(arrays.out, row * count, count)
    if sizes.feedback == BEST_ID or best == NO_ID:
        return best

    logits = arrays.logits
    for id in range(count):
        logits[id] = arrays.out[row * count + id]
        if sizes.gives_probabilities:
            logits[id] = math.log(logits[id])
    if sizes.top_k:
        keep_largest(logits, count, sizes.top_k, arrays.heap)
    return drawn_id(logits, count, best, arrays.temperature[0], uniform(arrays.seeds[row], step))


@inlined
def _feed_values(arrays: LoopArrays, sizes: LoopSizes, step: int, row: int) -> None:
    width = sizes.out_width
    for index in range(width):
        value = arrays.out[row * width + index]
        arrays.values[(step * sizes.rows + row) * width + index] = value
        arrays.x[row * sizes.x_width + arrays.fed_columns[index]] = value


@inlined
def _feed_id(arrays: LoopArrays, sizes: LoopSizes, step: int, row: int) -> int:
    id = _chosen_id(arrays, sizes, step, row)
    if id < 0:
        return NOT_FINITE
    arrays.ids[step * sizes.rows + row] = id
    for index in range(sizes.stop_count):
        if arrays.stop[index] == id:
            arrays.running[row] = 0
    if not arrays.running[row] or step + 1 == sizes.steps:
        return GOES_ON

    if id >= sizes.id_limit:
        return ID_TOO_LARGE
    if sizes.fed_count:  # one-hot
        for index in range(sizes.fed_count):
            arrays.x[row * sizes.x_width + arrays.fed_columns[index]] = index == id
    elif address_of(arrays.x_ids):
        arrays.x_ids[row] = id
    else:
        arrays.x[row] = id
    return GOES_ON


@inlined
def _feed_known(arrays: LoopArrays, sizes: LoopSizes, step: int, row: int) -> None:
    start = (step * sizes.rows + row) * sizes.known_count
    for index in range(sizes.known_count):
        arrays.x[row * sizes.x_width + arrays.known_columns[index]] = arrays.known[start + index]


def _generate(addresses: Addresses, sizes: LoopSizes, first: int, end: int) -> int:
    """Take the steps from `first` up to `end`. Step 0 finds its output in place."""
    arrays = struct_at(LoopArrays, addresses)
    for step in range(first, end):
        if step and sizes.kernel:
            _step_model(arrays, sizes, (step - 1) % 2)
        if sizes.cancel_flag and struct_at(CancelFlag, sizes.cancel_flag).is_set:
            return CANCELLED
        for index in range(sizes.failure_count):
            if arrays.failures[index] != 0:
                return FRAME_REFUSED

        still_running = 0
        for row in range(sizes.rows):
            if not arrays.running[row]:
                continue
            arrays.lengths[row] = step + 1
            if sizes.feedback == VALUES:
                _feed_values(arrays, sizes, step, row)
            else:
                status = _feed_id(arrays, sizes, step, row)
                if status != GOES_ON:
                    return status
            if step + 1 < sizes.steps:
                _feed_known(arrays, sizes, step, row)
            still_running += arrays.running[row]
        if not still_running:
            return ALL_STOPPED
    return GOES_ON


generate = Entry(_generate, "generate", digest_files(sorted(Path(__file__).parent.glob("*.py"))))
