"""The GPU's instructions that the kernels use beyond arithmetic.

Each is given twice: as PTX for the compiler, and as a Python body that says what it does, which
the simulator runs. A cluster is the blocks along the grid's first axis, and a rank is a block's
place in it. Positions in shared memory count floats.
"""

import threading
import time
from typing import Any, cast

import numpy as np

from rnncell.cuda.emit.language import Float, Pointer, instruction

Quad = tuple[Float, Float, Float, Float]

_POLL = 1e-3  # seconds; a simulated thread that spins would keep the GIL from the one it waits for


def _simulated() -> Any:
    """The simulator runs a cluster as one block, with the ranks along its second axis."""
    return threading.current_thread()


@instruction("mov.u32 $0, %tid.x;", gives="r", pure=True)
def thread() -> int:
    return int(_simulated().threadIdx.x)


@instruction("mov.u32 $0, %ctaid.x;", gives="r", pure=True)
def rank() -> int:
    return int(_simulated().threadIdx.y)


@instruction("mov.u32 $0, %ctaid.y;", gives="r", pure=True)
def cluster() -> int:
    return int(_simulated().blockIdx.y)


@instruction("mov.u32 $0, %ctaid.z;", gives="r", pure=True)
def direction() -> int:
    return int(_simulated().blockIdx.z)


@instruction("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def exp2(x: Float) -> Float:
    return cast(Float, np.exp2(x))


@instruction("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def reciprocal(x: Float) -> Float:
    return 1 / x


@instruction(
    "{ .reg .b64 a; mad.lo.s64 a, $5, 4, $4; ld.global.nc.v4.f32 {$0, $1, $2, $3}, [a]; }",
    "pl",
    "ffff",
)
def load_quad(pointer: Pointer, at: int) -> Quad:
    """`at` is a multiple of 4."""
    return cast(Quad, tuple(pointer[at : at + 4]))


@instruction(
    "{ .reg .b32 a; mad.lo.u32 a, $5, 4, $4; ld.shared.v4.f32 {$0, $1, $2, $3}, [a]; }",
    "sr",
    "ffff",
)
def load_shared_quad(at: int, offset: int) -> Quad:
    """A constant `offset` becomes part of the instruction."""
    return load_quad(_simulated().cluster.shared[rank()], at + offset)


@instruction("st.shared.f32 [$0], $1;", "sf")
def store_shared(at: int, value: Float) -> None:
    _simulated().cluster.shared[rank()][at] = value


@instruction("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "fr", "f")
def swap(value: Float, distance: int) -> Float:
    """Trade values with the thread whose number differs in this bit. The whole warp must call."""
    wire = _simulated().cluster.wire
    wire(rank(), thread() ^ distance, distance).put(value)
    return cast(Float, wire(rank(), thread(), distance).get())


@instruction("bar.sync 0;")
def synchronize_block() -> None:
    _simulated().syncthreads()


# The rest need several blocks in a cluster, and so sm_90. A counter takes two floats of shared
# memory. It ends a round once the bytes that `expect` announced have come, in either order.


@instruction("mbarrier.init.shared.b64 [$0], 1; fence.mbarrier_init.release.cluster;", "s")
def open_counter(counter: int) -> None:
    _simulated().cluster.shared[rank()][counter : counter + 2] = 0


@instruction("barrier.cluster.arrive; barrier.cluster.wait;")
def synchronize_cluster() -> None:
    _simulated().syncthreads()


@instruction("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "sr")
def expect(counter: int, nbytes: int) -> None:
    _simulated().cluster.count(rank(), counter, nbytes)


@instruction(
    "{ .reg .b32 a, c; mapa.shared::cluster.u32 a, $1, $0; mapa.shared::cluster.u32 c, $3, $0;"
    " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], $2, [c]; }",
    "rsfs",
)
def store_remote(to: int, at: int, value: Float, counter: int) -> None:
    """Store into the shared memory of the block of rank `to`, and count the bytes there."""
    _simulated().cluster.shared[to][at] = value
    _simulated().cluster.count(to, counter, -4)


@instruction(
    "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; selp.u32 $0, 1, 0, p; }",
    "sr",
    "r",
)
def has_ended(counter: int, parity: int) -> int:
    """Whether the latest round of this parity has ended."""
    time.sleep(_POLL)
    return int(_simulated().cluster.shared[rank()][counter + 1] % 2 != parity)
