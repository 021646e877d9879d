"""The shortest way through a forward: for x and states that need no conversion, and no options.

The general way takes longer in Python than a small cell takes for a step. This one does nothing
else and explains nothing: it declines, and the general way then converts, or says what is wrong.
"""

from typing import Any

import numpy as np
from numpy import empty  # looking up `np.empty` would add a fifth to each allocation

from rnncell.cancellation import this_thread
from rnncell.cpu.execution import Packed, borrow_scratch, return_scratch
from rnncell.cpu.guests import HOST
from rnncell.cpu.planning.program import Program
from rnncell.cpu.runtime import runner
from rnncell.cpu.runtime.pool import POOL
from rnncell.model.calls.arguments import CallChecker
from rnncell.results import Result, Shortcut

_FLOAT32 = np.dtype(np.float32)


def shortcut(program: Program, call: CallChecker) -> Shortcut:
    """A closure, since its variables are quicker to reach than attributes."""
    x_form = np.broadcast_to(np.zeros((), call.dtype("x")), call.shapes["x"])  # takes no memory
    y_shape = call.shapes["y"]
    h_shape = call.shapes["h_n"]
    c_shape = call.shapes.get("c_n")
    has_layers = program.network.descriptor.output_layers
    out_form = (call.shapes["out"], call.dtype("out")) if has_layers else None
    steps, batch = call.steps, call.batch
    image, scratch_bytes = program.image, program.scratch_bytes
    wants_threads = program.schedule.threads > 1
    are_ready, execute = runner.are_ready.run, runner.execute.run

    def forward(packed: Packed, x: Any, h0: Any, c0: Any) -> Result | None:
        h_n = empty(h_shape, _FLOAT32)
        c_n = empty(c_shape, _FLOAT32) if c_shape else None
        if not are_ready(x, x_form, h0, h_n, c0, c_n) or (wants_threads and HOST.lender):
            return None
        y = empty(y_shape, _FLOAT32)
        out = empty(*out_form) if out_form else y
        scratch = borrow_scratch(scratch_bytes)
        arrays = (
            image, POOL.memory, scratch, None, None, packed.memory,
            x, None, h0, c0, y, out, h_n, c_n,
        )  # fmt: skip
        status = execute(arrays, steps, steps, batch, this_thread.flag_address)
        return_scratch(scratch)
        return None if status else Result(y, out, h_n, c_n)

    return forward
