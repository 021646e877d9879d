"""A network's programs, made as calls need them."""

from functools import lru_cache, partial

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.kernels import halves
from rnncell.cpu.kernels.ops.recurrence import run_steps
from rnncell.cpu.kernels.ops.row_ops import run_copy
from rnncell.cpu.planning.memory import BASES, Arena
from rnncell.cpu.planning.network import Network
from rnncell.cpu.planning.packing import transposing
from rnncell.cpu.planning.program import Program
from rnncell.cpu.planning.scheduling.schedule import Schedule, schedule
from rnncell.cpu.runtime import pool
from rnncell.cpu.runtime.alignment import round_up
from rnncell.cpu.runtime.pipeline import run_pipeline
from rnncell.errors import UnsupportedError
from rnncell.model.calls.kinds import BACKWARD_KINDS
from rnncell.model.descriptor import Descriptor

# A training call whose widest rows take more bytes than this gets no room to spare. It runs so
# long that a plan of its own costs nothing beside it.
_LARGEST_SHARED_TRAINING = 16 << 20


def _coarse(size: int) -> int:
    """The next size with two leading bits, so that similar calls share a program."""
    low_bits = max((size - 1).bit_length() - 2, 0)
    return round_up(size, 1 << low_bits)


def _sums_alike(exact: Schedule, roomy: Schedule) -> bool:
    """Whether both add up a weight's gradient in the same order, and so give the same bits."""
    if (roomy.threads, roomy.shards) != (exact.threads, exact.shards):
        return False
    return roomy.time_tile_rows == exact.time_tile_rows or not exact.has_many_time_tiles


def check_backward(descriptor: Descriptor) -> None:
    if refusal := descriptor.backward_refusal:
        raise UnsupportedError(refusal)


def _forward(
    network: Network,
    steps: int,
    batch: int,
    threads: int,
    observe: bool,
    *,
    train: bool = False,
    with_fallback: bool = False,
) -> Program:
    if train:
        check_backward(network.descriptor)
    plan = schedule(network.load, steps, batch, threads, train)
    fallback = None
    if with_fallback and (plan.shards > 1 or plan.pipeline_cut is not None):
        fallback = _forward(network, steps, batch, 1, observe)
    workspace = Arena(BASES.index("workspace")) if train else None
    return Program(network, plan, workspace=workspace, observe=observe, fallback=fallback)


def _backward(forward: Program, kind: str) -> Program:
    data, weights = BACKWARD_KINDS[kind]
    return Program(
        forward.network, forward.schedule, workspace=forward.workspace, data=data, weights=weights
    )


class Planner:
    """Its caches do not refer back to it, so it is freed with its cell, without the collector."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.network = Network(descriptor)
        self.forward = lru_cache(256)(partial(_forward, self.network))
        self.backward = lru_cache(256)(_backward)

    def inference(self, steps: int, batch: int, threads: int, observe: bool) -> Program:
        """A program for at least this size that also runs well when other calls hold the pool."""
        return self.forward(_coarse(steps), _coarse(batch), threads, observe, with_fallback=True)

    def training(self, steps: int, batch: int, threads: int, observe: bool) -> Program:
        """A program for at least this size, with the bits of one for exactly this size."""
        load = self.network.load
        if steps * batch * load.row_bytes <= _LARGEST_SHARED_TRAINING:
            exact = schedule(load, steps, batch, threads, train=True)
            for size in (_coarse(steps), _coarse(batch)), (_coarse(steps), batch):
                if _sums_alike(exact, schedule(load, *size, threads, train=True)):
                    return self.forward(*size, threads, observe, train=True)
        return self.forward(steps, batch, threads, observe, train=True)

    def kernels(self, backward: bool) -> frozenset[Kernel]:
        """Every kernel that a call of any size may need."""
        long = 1 << 20  # enough for several time tiles
        kernels = self.forward(long, 1, 1, False).kernels | halves.KERNELS
        kernels |= {run_steps}  # what only several rows need
        kernels |= pool.KERNELS | {run_pipeline, run_copy}  # what only several threads need
        if backward:
            training = self.forward(long, 1, 1, False, train=True)
            kernels |= self.backward(training, "backward").kernels | transposing.KERNELS
        return kernels

    def compile(self, backward: bool) -> None:
        for kernel in self.kernels(backward):
            kernel.compile()
