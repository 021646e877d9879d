"""A cell's step, for the loop to call."""

from collections.abc import Mapping

import numpy as np

from rnncell.cancellation import this_thread
from rnncell.cpu.execution import Packed, as_bases
from rnncell.cpu.passes import CpuForward
from rnncell.cpu.runtime import runner
from rnncell.cpu.runtime.alignment import allocate
from rnncell.cpu.runtime.pool import POOL
from rnncell.model.calls.bound_step import BoundStep
from rnncell.model.signature import Array
from rnncell.model.tensors import STATES


def bind_step(
    plan: object, packed: object, x: Array, states: Mapping[str, Array], lengths: Array | None
) -> BoundStep:
    """`plan` is the CPU's, for this x of one step. `states` are as forward takes them."""
    assert isinstance(plan, CpuForward)
    assert isinstance(packed, Packed)
    program = plan.program
    descriptor = plan.backend.descriptor
    y = np.empty(plan.call.shapes["y"], np.float32)
    out = y
    if descriptor.output_layers:
        out = np.empty(plan.call.shapes["out"], np.int64 if descriptor.gives_ids else np.float32)
    tensors = {"x": x, "lengths": lengths, "y": y, "out": out, "weights": packed.memory}
    tensors["scratch"] = allocate(program.scratch_bytes)

    # Each call reads the states that the one before it wrote.
    even = dict(tensors)
    odd = dict(tensors)
    for first, state in states.items():
        even[first] = odd[STATES[first]] = state.copy()
        odd[first] = even[STATES[first]] = np.empty(state.shape, np.float32)

    if program.schedule.threads > 1:
        POOL.start(program.schedule.threads)
    return BoundStep(
        kernel=runner.execute.address,
        arrays=(as_bases(program, even), as_bases(program, odd)),
        words=(1, 1, x.shape[1], this_thread.flag_address),
        x=x[0],
        out=out[0],
    )
