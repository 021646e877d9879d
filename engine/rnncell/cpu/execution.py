"""The path into compiled code that `forward`, `backward` and bindings share."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rnncell.cancellation import this_thread
from rnncell.cpu.guests import HOST
from rnncell.cpu.planning.network import Network
from rnncell.cpu.planning.packing import transposing
from rnncell.cpu.planning.program import Program
from rnncell.cpu.runtime import call_state, runner
from rnncell.cpu.runtime.alignment import Bytes, allocate
from rnncell.cpu.runtime.pool import POOL
from rnncell.cpu.runtime.threads import available_cpus
from rnncell.errors import CancelledError, TensorError
from rnncell.model.calls.arguments import check_lengths
from rnncell.model.layouts import Layout
from rnncell.model.number_types import Floats
from rnncell.model.weights.native import Weights

Arrays = tuple[Any, ...]  # an array or None for each of a network's bases

_LARGEST_SPARE = 128 << 20
_MOST_SPARES = available_cpus()
_spares: list[Bytes] = []  # scratch that no call owns, shared by all cells


class Packed:
    """One set of weights, with the forms that the kernels read."""

    def __init__(self, network: Network, weights: Weights) -> None:
        self._network = network
        self.weights = weights
        self.memory = network.weights.fill(weights.plain)

    @cached_property
    def transposed(self) -> Bytes:
        for kernel in transposing.KERNELS:  # a backward has come, so more weights will follow
            kernel.compile()
        return self._network.transposed.fill(self.weights.plain)


def borrow_scratch(nbytes: int) -> Bytes:
    try:
        scratch = _spares.pop()
    except IndexError:
        return allocate(nbytes)
    return scratch if len(scratch) >= nbytes else allocate(nbytes)


def return_scratch(scratch: Bytes) -> None:
    if len(scratch) <= _LARGEST_SPARE and len(_spares) < _MOST_SPARES:
        _spares.append(scratch)


def as_bases(program: Program, named: Mapping[str, Any]) -> Arrays:
    named = {**named, "program": program.image, "pool": POOL.memory}
    return tuple(map(named.get, program.network.bases))


def run(program: Program, arrays: Arrays, steps: int, extent: int, batch: int) -> None:
    """`extent` is the number of steps that the sequences have room for."""
    flag = this_thread.flag_address
    threads = program.schedule.threads
    if threads > 1 and HOST.lender:
        with HOST.guests(HOST.lender, threads) as pool:
            bases = list(arrays)
            bases[runner.POOL_BASE] = pool
            status = runner.execute.run(tuple(bases), steps, extent, batch, flag)
    else:
        status = runner.execute.run(arrays, steps, extent, batch, flag)
    if not status:
        return
    if status == call_state.NEEDS_WORKERS:
        POOL.start(threads)
        run(program, arrays, steps, extent, batch)
    elif status == call_state.CANCELLED:
        raise CancelledError("the call was cancelled")
    elif status == call_state.BAD_LENGTH:
        check_lengths(arrays[runner.LENGTHS_BASE], steps)
        run(program, arrays, steps, extent, batch)  # another thread has mended them meanwhile
    else:
        size = program.network.descriptor.vocabulary_size
        ids = arrays[program.network.bases.index("x")]
        wrong = ids[(ids < 0) | (ids >= size)][:8].tolist()
        raise TensorError(f"the ids in x must be from 0 to {size - 1}, got {wrong}")


def store_gradient(parts: list[Floats], target: Floats, layout: Layout, add: bool) -> None:
    """Sum the shards' parts into an array in this layout."""
    if not (parts or add):
        target.fill(0)
    for part in parts:
        if layout.format == "packed":
            part = layout.blocked_view(part)
        into = target.reshape(part.shape)
        if add:
            np.add(into, part, out=into)
        else:
            np.copyto(into, part)
        add = True
