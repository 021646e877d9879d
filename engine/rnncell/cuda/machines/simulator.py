"""numba's CUDA simulator as a machine. It runs a Python thread for each GPU thread."""

import contextlib
import functools
import itertools
import queue
import threading
from typing import Any

import numpy as np
from numba.cuda.simulator.kernel import FakeCUDAKernel
from numpy.lib.stride_tricks import as_strided

from rnncell.cuda.emit.compiler import KernelSpec
from rnncell.cuda.machines.base import Array, Launch, StridedMatrices
from rnncell.cuda.tiling import Limits
from rnncell.model.number_types import as_array, as_float32

# A small GPU, on which small cells meet every way of running.
LIMITS = Limits(
    processors=4, cluster_blocks=2, shared_bytes=1 << 16, warp=4, threads=8, registers=64
)

_launching = threading.Lock()  # numba simulates one kernel at a time


class Simulator:
    arrays: Any = np

    def __init__(self, limits: Limits = LIMITS) -> None:
        self.limits = limits

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def holds(self, value: object) -> bool:
        return False

    def upload(self, array: Any) -> Array:
        return array.copy()

    keep = download = upload

    def adopt(self, name: str, value: object) -> Array:
        return as_float32(name, value)

    def view(self, name: str, value: object) -> Array:
        return as_array(name, value)

    def has_loaded(self, kernel: KernelSpec) -> bool:
        return True

    def load(self, kernel: KernelSpec) -> Launch:
        return functools.partial(_launch, kernel, kernel.make(*kernel.parameters))

    def clusters(self, kernel: KernelSpec) -> int:
        return self.limits.processors // kernel.cluster_blocks

    def multiply(self, a: StridedMatrices, b: Array, out: Array, depth: int, exact: bool) -> None:
        strides = 4 * a.direction_stride, 4 * a.stride, 4
        rows = as_strided(a.array, (*out.shape[:2], depth), strides)
        with np.errstate(all="ignore"):
            np.matmul(rows, b[..., :depth].swapaxes(1, 2), out=out)


class _SimulatedCluster:
    """What `instructions` keeps for blocks that run together."""

    def __init__(self, kernel: KernelSpec, blocks: int) -> None:
        self.shared = np.full((blocks, kernel.shared_floats), np.nan, np.float32)
        self._wires: dict[object, queue.SimpleQueue[Any]] = {}
        self._counting = threading.Lock()

    def wire(self, *name: int) -> queue.SimpleQueue[Any]:
        return self._wires.setdefault(name, queue.SimpleQueue())

    def count(self, rank: int, counter: int, nbytes: int) -> None:
        """A counter holds the bytes that are still due, and the rounds that have ended."""
        with self._counting:
            self.shared[rank, counter] += nbytes
            self.shared[rank, counter + 1] += self.shared[rank, counter] == 0


def _launch(
    kernel: KernelSpec, function: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...]
) -> None:
    blocks, *others = grid
    clusters = {
        at: _SimulatedCluster(kernel, blocks) for at in itertools.product(*map(range, others))
    }
    flat = [each.reshape(-1) if isinstance(each, np.ndarray) else each for each in arguments]

    def run() -> None:
        thread: Any = threading.current_thread()
        thread.cluster = clusters[thread.blockIdx.y, thread.blockIdx.z]
        with np.errstate(all="ignore"):
            function(*flat)

    # numba runs one block after another, so blocks that wait for each other must be one to it.
    with _launching:
        FakeCUDAKernel(run, device=False)[(1, *others), (kernel.threads, blocks)]()
