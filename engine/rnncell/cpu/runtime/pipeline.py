"""A chain cut into two legs, which two threads take side by side, one run apart.

The threads meet once in a run, where dividing the units would have them meet at every step.
"""

from rnncell.cpu.emit.intrinsics import call, struct_at, words_at
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.kernels.moving import copy_vectors
from rnncell.cpu.kernels.ops.transfer import Shift
from rnncell.cpu.runtime.call_state import Chain, row_address
from rnncell.cpu.runtime.pool import share

_SECOND, _FIRST, _TASK = range(3)  # the caller takes the second leg, which writes its results


@Kernel
def run_relay(relay: int, threads: int, part: int, parts: int) -> None:
    """`relay` leads to the legs, and the task that takes a leg's next run."""
    words = words_at(relay)
    first, task = struct_at(Chain, words[_FIRST]), words[_TASK]
    call(task, relay, threads, _FIRST, 2)
    while not first.closing:
        share(first.lane.call.team, threads, task, relay, 1, 2)
    call(task, relay, threads, _SECOND, 2)


@Kernel
def run_copy(op: Shift, _: int, part: int, parts: int) -> None:
    """`vectors` is the stride of both."""
    chain = op.chain
    source, target = row_address(op.source, chain, 0), row_address(op.target, chain, 0)
    copy_vectors(target, source, chain.rows * op.vectors)
